"""What a script's answer says beyond one step."""

from dataclasses import dataclass

from lcm.cost.estimate import Estimate
from lcm.units import duration, long_duration


@dataclass(frozen=True)
class LoaderCost:
    """A data loader's pace, as measured on this machine. It is no part of the step's time."""

    batch_ms: float
    step_ms: float
    """For all the batches of one step."""
    workers: int

    def __str__(self) -> str:
        workers = f"{self.workers or 'no'} worker{'s' * (self.workers != 1)}"
        return f"{duration(self.batch_ms)} a batch on this machine, with {workers}"


@dataclass(frozen=True)
class Epoch:
    """One pass over a data loader, with the waits for it."""

    time_ms: Estimate
    steps: int

    def __str__(self) -> str:
        return f"{long_duration(self.time_ms)} for {self.steps:,} step{'s' * (self.steps != 1)}"
