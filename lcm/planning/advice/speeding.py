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
_NOTABLY_LESS = 0.9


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
            is_leaner = change.topic == "attention" and changed.peak_bytes < _NOTABLY_LESS * trial.peak_bytes
            if (is_leaner and not trial.fits) or self._offers.is_better(chain[-1], changed):
                chain.append(changed)
        return chain

    def finished(self, trial: Trial) -> list[Trial]:
        """With the changes that need no new trace: removing syncs, compiling, and CUDA graphs."""
        if not trial.fits and _LEFT_BY_COMPILING * trial.peak_bytes > self._fitter.room_bytes:
            return [trial]
        syncs = self._candidates.without_syncs(trial.graph)
        chain = self.improved(trial, [syncs])
        start, mode = chain[-1], trial.graph.step.compile
        compiled = start if mode else self._compiled(start, COMPILE, syncs)
        chain += [compiled] * (not mode and self._is_better(start, compiled))
        if trial.predictor.device.kind != "cuda" or mode not in (False, True):
            return chain
        if 2 * compiled.forecast.host_time_ms().high <= compiled.forecast.device_ms.sum():
            self._offers.leave_out(CUDA_GRAPHS, "CUDA graphs spare the host, but the GPU sets the pace.")
            return chain
        # They take the place of compiling, so their gain is over the same step as its gain is.
        replayed = self._compiled(start, CUDA_GRAPHS, syncs)
        rival = start if replayed.time_ms < _NOTABLY_LESS * compiled.time_ms.value else compiled
        return chain + [replayed] * (replayed.fits and self._is_better(rival, replayed))

    def _compiled(self, trial: Trial, mode: Change, syncs: Change | None) -> Trial:
        compiled = self._with(trial, mode)
        # A sync also cuts the compiled code in two.
        return compiled if syncs in compiled.changes else self.improved(compiled, [syncs])[-1]

    def _is_better(self, before: Trial, after: Trial) -> bool:
        return (after.fits and not before.fits) or self._offers.is_better(before, after)

    def _with(self, trial: Trial, change: Change) -> Trial:
        return self._fitter.with_room(self._trials.of(joined(trial.changes, change)))
