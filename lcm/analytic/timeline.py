"""The scheduler: tasks run in order on their queues, each as soon as it may.

A duration is a vector of scenarios. A task's end never falls when a duration rises, so the scenarios at the
ends of the tasks' intervals bound the whole.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from lcm.cost import Estimate, Source

# The columns are pairs of (computation, communication), each at its value, its low end, its high end or 0.
_VALUE, _LOW, _HIGH, _FREE, _FREE_LOW, _FREE_HIGH, _MOST_EXPOSED, _LEAST_EXPOSED = range(8)
_UNBOUNDED_MS = 1e100
"""It stands for an unknown upper bound, since infinity cannot be subtracted or multiplied by 0."""
INSTANT = np.zeros(8)
INSTANT.flags.writeable = False


def computing(time_ms: Estimate) -> np.ndarray:
    value, low, high = time_ms.value, time_ms.low, min(time_ms.high, _UNBOUNDED_MS)
    return np.array([value, low, high, value, low, high, low, high], dtype=float)


def computing_factor(value: float, low: float, high: float) -> np.ndarray:
    """What to multiply a computation's scenarios by."""
    return computing(Estimate(value, low, high, "analytic"))


def communicating(time_ms: Estimate) -> np.ndarray:
    value, low, high = time_ms.value, time_ms.low, time_ms.high
    return np.array([value, low, high, 0, 0, 0, high, low], dtype=float)


def expected(scenarios: np.ndarray) -> float:
    return float(scenarios[_VALUE])


def elapsed(scenarios: np.ndarray, source: Source) -> Estimate:
    value, low, high = scenarios[[_VALUE, _LOW, _HIGH]].tolist()
    return Estimate(
        value, min(low, value), max(high, value) if high < _UNBOUNDED_MS**0.5 else math.inf, source
    )


def exposed(scenarios: np.ndarray, source: Source) -> Estimate:
    """How much sooner it would end if communication took no time."""
    slowed = scenarios[[_VALUE, _LEAST_EXPOSED, _MOST_EXPOSED]]
    gains = np.maximum(slowed - scenarios[[_FREE, _FREE_HIGH, _FREE_LOW]], 0).tolist()
    return Estimate(gains[0], min(gains), max(gains), source)


class Schedule:
    """Add each task after those that it waits for."""

    def __init__(self) -> None:
        self._free_at: dict[Hashable, np.ndarray] = {}

    def ready_at(self, queues: Sequence[Hashable], after: Sequence[np.ndarray] = ()) -> np.ndarray:
        """When the queues are free and the moments `after` have passed."""
        moment = INSTANT
        for earliest in (*after, *(self._free_at.get(queue, INSTANT) for queue in queues)):
            moment = earliest if moment is INSTANT else np.maximum(moment, earliest)
        return moment

    def run(
        self, duration: np.ndarray, queues: Sequence[Hashable], after: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """Add a task that holds all its queues at once, and return when it ends."""
        end = self.ready_at(queues, after) + duration
        for queue in queues:
            self._free_at[queue] = end
        return end

    @property
    def end(self) -> np.ndarray:
        return self.ready_at(list(self._free_at))
