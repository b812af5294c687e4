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
                is_unsuited = "none of the enabled attention kernels" in str(error)
                self._offers.leave_out(
                    change, "It does not take these inputs." if is_unsuited else str(error)
                )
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
        mode, on_gpu = trial.graph.step.compile, trial.predictor.device.kind == "cuda"
        compiled = self._compile(chain, COMPILE, syncs) if not mode else chain[-1]
        if on_gpu and mode in (False, True):
            if 2 * compiled.forecast.host_time_ms().high > compiled.forecast.device_ms.sum():
                self._compile(chain, CUDA_GRAPHS, syncs)
            else:
                self._offers.leave_out(CUDA_GRAPHS, "CUDA graphs spare the host, but the GPU sets the pace.")
        return chain

    def _compile(self, chain: list[Trial], mode: Change, syncs: Change | None) -> Trial:
        """The last of `chain` in this mode. It joins the chain if it is better."""
        compiled = self._with(chain[-1], mode)
        if syncs not in compiled.changes:  # A sync also cuts the compiled code in two.
            compiled = self.improved(compiled, [syncs])[-1]
        if (compiled.fits and not chain[-1].fits) or self._offers.is_better(chain[-1], compiled):
            chain.append(compiled)
        return compiled

    def _with(self, trial: Trial, change: Change) -> Trial:
        return self._fitter.with_room(self._trials.of(joined(trial.changes, change)))
