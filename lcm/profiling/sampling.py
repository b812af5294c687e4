"""How often to run something, and which of its times to believe."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from lcm.errors import LcmError, unknown
from lcm.store.record import COLD, CONTENDED, NOISY, THROTTLED, spread

if TYPE_CHECKING:
    from lcm.profiling.backends.backend import Backend

METHODS = ("eager", "graph-replay")
PROBE_S = 1.0
"""The host is probed only if so much time is left."""

_NOISY_SPREAD = 0.15
_TARGET_ERROR = 0.01
_MOST_WARMUPS = _MOST_SAMPLES = 100
_WAIT_SHARE = 0.1
"""A sample is disturbed if more than this share of it went to other processes."""


@dataclass(frozen=True)
class Sampling:
    """Without `warmup` and `repeats` it adapts: it repeats until the median is steady or its time is up."""

    warmup: int | None = None
    repeats: int | None = None
    method: Literal["eager", "graph-replay"] = "eager"
    effort: float = 1.0
    """Scales the time spent on adaptive repeats, which at 1 is about 15 ms for an op and 0.5 s for a step."""

    def __post_init__(self) -> None:
        for name, value, least in (("warmup", self.warmup, 0), ("repeats", self.repeats, 1)):
            if value is not None and (type(value) is not int or value < least):
                raise LcmError(f"{name} must be a whole number of {least} or more, not {value!r}.")
        if self.method not in METHODS:
            raise unknown("method", str(self.method), METHODS)


class Sample(NamedTuple):
    time_ms: float
    host_time_ms: float
    op_times_ms: Mapping[int, float] = {}


def noise_flags(samples_ms: Sequence[float]) -> tuple[str, ...]:
    return (NOISY,) if spread(samples_ms) > _NOISY_SPREAD else ()


class Timer:
    """Takes the samples of one job. `end` is the `time.monotonic()` by which it should be done."""

    def __init__(
        self, backend: "Backend", sampling: Sampling, budget_ms: float, end: float, threads: int
    ) -> None:
        self._backend, self._sampling = backend, sampling
        self._budget_ms = budget_ms * sampling.effort
        self._end, self._threads = end, threads

    def warm_up(self, run: Callable[[], object]) -> float | None:
        """Returns how long the last run took, if there was one."""
        wanted, spent_ms, last_ms = self._sampling.warmup, 0.0, None
        for count in range(_MOST_WARMUPS if wanted is None else wanted):
            start = self._backend.clock_ms()
            run()
            self._backend.synchronize()
            last_ms = self._backend.clock_ms() - start
            # The first run loads code and makes plans. Long work has little more to gain from a second.
            spent_ms += last_ms if count else 0
            enough = spent_ms > self._budget_ms / 10 or last_ms > 4 * self._budget_ms
            if wanted is None and (enough or self._late(2 * last_ms)):
                break
        return last_ms

    def collect(self, take: Callable[[], Sample]) -> tuple[list[Sample], tuple[str, ...]]:
        """The samples, and their flags."""
        backend, repeats = self._backend, self._sampling.repeats
        calm: list[Sample] = []
        disturbed: list[Sample] = []
        everything: list[Sample] = []
        spent_ms = 0.0
        while True:
            waited_ms, start = backend.waited_ms(), backend.clock_ms()
            sample = take()
            elapsed_ms = backend.clock_ms() - start
            waited_ms = backend.waited_ms() - waited_ms
            spent_ms += elapsed_ms
            if waited_ms > _WAIT_SHARE * elapsed_ms:
                disturbed.append(sample := self._without_wait(sample, waited_ms, elapsed_ms))
            else:
                calm.append(sample)
            everything.append(sample)
            if len(everything) == repeats if repeats else self._done(calm, everything, spent_ms, elapsed_ms):
                break

        enough = len(calm) >= (3 if self._threads == 1 else 1)
        kept = calm if enough and not repeats else everything
        flags = [THROTTLED] if backend.throttled() else []
        if self._sampling.warmup == 0 and len(kept) < 3:  # Among more, the median leaves the first run out.
            flags.append(COLD)
        if 2 * len(disturbed) > len(kept) and kept is everything:
            # One thread's wait can be taken off its time. Among several, it stalls the rest unseen.
            flags.append(NOISY if self._threads == 1 else CONTENDED)
        else:
            flags += noise_flags([sample.time_ms for sample in kept])
        return kept, tuple(flags)

    def _done(self, calm: list[Sample], everything: list[Sample], spent_ms: float, last_ms: float) -> bool:
        if len(everything) >= _MOST_SAMPLES or self._late(last_ms):
            return True
        if len(calm) < 3:
            return len(everything) >= 3 and spent_ms > 3 * self._budget_ms
        error = spread([sample.time_ms for sample in calm]) / math.sqrt(len(calm))
        steady = len(calm) >= 7 and error < _TARGET_ERROR and spent_ms > self._budget_ms / 3
        return steady or spent_ms > self._budget_ms

    def _late(self, run_ms: float) -> bool:
        """Whether there is no time for another run like this one and for what follows the sampling."""
        return time.monotonic() + 4 * run_ms / 1e3 > self._end

    def _without_wait(self, sample: Sample, waited_ms: float, elapsed_ms: float) -> Sample:
        if self._threads != 1 or waited_ms >= elapsed_ms:
            return sample
        share = 1 - waited_ms / elapsed_ms
        return Sample(sample.time_ms * share, sample.host_time_ms * share, sample.op_times_ms)
