"""A campaign's time box."""

import time

from lcm.profiling.lock import seconds_until

# With the imports, a campaign of nine minutes then ends within ten.
_MOST_START_S = 40.0


class Clock:
    """It starts with the first result, so that even a short campaign outlasts the start of its workers."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.deadline = time.monotonic() + _MOST_START_S + seconds
        """A `time.monotonic()`."""

    def start(self) -> None:
        """Calls after the first change nothing."""
        self.deadline = min(self.deadline, time.monotonic() + self.seconds)

    def stop(self) -> None:
        self.deadline = min(self.deadline, time.monotonic())

    def left_s(self) -> float:
        return seconds_until(self.deadline)
