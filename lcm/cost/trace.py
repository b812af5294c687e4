"""What a profiler trace tells beyond the cost. Points in time are in ms from the trace's first event."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TracedCollective:
    name: str
    start_ms: float
    end_ms: float


@dataclass(frozen=True, slots=True)
class TracedStep:
    """When a step and its phases start and end. An end includes the device's work. A missing one is None."""

    name: str
    start_ms: float
    forward_start_ms: float | None
    backward_end_ms: float | None
    collectives: tuple[TracedCollective, ...]
    end_ms: float | None


@dataclass(frozen=True, slots=True)
class TraceSummary:
    kernel_count: int
    kernel_time_ms: float
    """It counts only kernels, whereas `Cost.device_time_ms` counts copies and memsets too."""
    steps: tuple[TracedStep, ...]
