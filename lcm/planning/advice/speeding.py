"""Adding the changes that only save time, one after another. Each stays only if it gains."""

from collections.abc import Iterable

from lcm.errors import LcmError
from lcm.planning.advice.candidates import Candidates
from lcm.planning.advice.changes import COMPILE, CUDA_GRAPHS, Change
from lcm.planning.advice.fitting import Fitter
from lcm.planning.advice.offers import Offers
from lcm.planning.advice.trials import Trial, Trials, joined

_LEFT_BY_COMPILING = 0.7
"""Compiling leaves at least this share of the peak."""
_NOTABLY_LEANER = 0.9


class Speeder:
    """Each method returns a chain: the trial that it was given, and then each faster one."""

    def __init__(self, trials: Trials, candidates: Candidates, fitter: Fitter, offers: Offers) -> None:
        self._trials, self._candidates, self._fitter, self._offers = trials, candidates, fitter, offers

    def improved(self, trial: Trial, changes: Iterable[Change | None]) -> list[Trial]:
        chain = [trial]
        for change in filter(None, changes):
            try:
                changed = self._with(chain[-1], change)
            except LcmError as error:
                self._offers.leave_out(change, str(error))
                continue
            is_leaner = (
                change.topic == "attention" and changed.peak_bytes < _NOTABLY_LEANER * trial.peak_bytes
            )
            if (is_leaner and not trial.fits) or self._offers.is_better(chain[-1], changed):
                chain.append(changed)
        return chain

    def finished(self, trial: Trial) -> list[Trial]:
        """With the changes that need no new trace: removing syncs, compiling, and CUDA graphs."""
        if not trial.fits and _LEFT_BY_COMPILING * trial.peak_bytes > self._fitter.room_bytes:
            return [trial]
        syncs = self._candidates.without_syncs(trial.graph)
        chain = self.improved(trial, [syncs])
        for mode in self._modes(trial):
            compiled = self._with(chain[-1], mode)
            if syncs not in compiled.changes:  # A sync also cuts the compiled code in two.
                compiled = self.improved(compiled, [syncs])[-1]
            if (compiled.fits and not chain[-1].fits) or self._offers.is_better(chain[-1], compiled):
                chain.append(compiled)
        return chain

    def _modes(self, trial: Trial) -> list[Change]:
        compiled, forecast = trial.graph.step.compile, trial.forecast
        modes = [] if compiled else [COMPILE]
        if trial.predictor.device.kind != "cuda" or compiled not in (False, True):
            return modes
        if 2 * forecast.host_time_ms().high > forecast.device_ms.sum() or trial.graph.nodes.sync.any():
            return [*modes, CUDA_GRAPHS]
        self._offers.leave_out(CUDA_GRAPHS, "CUDA graphs spare the host, and the GPU sets the pace.")
        return modes

    def _with(self, trial: Trial, change: Change) -> Trial:
        return self._fitter.with_room(self._trials.of(joined(trial.changes, change)))
