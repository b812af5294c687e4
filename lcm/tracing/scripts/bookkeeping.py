"""What a script reads of values that a trace does not have, such as its loss."""

from itertools import islice

import torch

from lcm.tracing import values
from lcm.tracing.data_dependent import UNKNOWN_IS_ONE, DataDependent, calling_frames, users_line
from lcm.tracing.python_calls import LCM_FOLDER, LIBRARIES
from lcm.tracing.scripts.replacing import ImportWatch
from lcm.tracing.stand_in import StandIn

_OURS = (LCM_FOLDER, *torch.__path__)


class Bookkeeping(DataDependent):
    """Outside its model, a script reads values to log them, to keep the best and to stop on NaN.

    That changes little of a step, so it does not make the graph a guess.
    """

    has_made_up = False
    """Whether the script holds any made-up value yet."""
    _reading: StandIn | None = None

    def read(self, tensor: StandIn, *, steers: bool = True) -> torch.Tensor:
        self._reading = tensor
        try:
            return super().read(tensor, steers=steers)
        finally:
            self._reading = None

    def _decide(self) -> None:
        if self._recorder.scopes.in_module:
            super()._decide()
        else:
            self._note_decision()

    def _assume(self, assumption: str, steers: bool = True) -> None:
        self.has_made_up = True
        if assumption == values.ALL_FINITE or not steers:
            return
        if self._reading is None or self._recorder.scopes.in_module or "random integer" in assumption:
            super()._assume(assumption, steers)
        elif self._reading.spec.dtype == "bool":
            self._note_decision(assumption)

    def _note_decision(self, assumption: str = UNKNOWN_IS_ONE) -> None:
        """A library's own checks are known to be harmless."""
        callers = [*islice((c for c in calling_frames() if not c[0].f_code.co_filename.startswith(_OURS)), 1)]
        if callers and not callers[0][0].f_code.co_filename.startswith(LIBRARIES):
            self._recorder.tape.note(
                f"{users_line(callers)} decides on a value that a trace does not have; lcm assumed that "
                f"{assumption}."
            )


def allow_made_up_floats(imports: ImportWatch) -> None:
    """They are of a subclass, which these two would refuse in a script's checkpoints and reports."""
    torch.serialization.add_safe_globals([float])
    imports.after(
        "yaml", lambda yaml: yaml.SafeDumper.add_multi_representer(float, yaml.SafeDumper.represent_float)
    )
