"""The checks that turn an answer into an exit code, for use in CI."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lcm.errors import LcmError

if TYPE_CHECKING:
    from lcm.cost import Cost

DOES_NOT_FIT = 3
TOO_SLOW = 4


@dataclass(frozen=True)
class CheckOptions:
    require_fit: Annotated[
        bool, Option("--require-fit", help=f"Exit with {DOES_NOT_FIT} unless it surely fits.")
    ] = False
    max_time_ms: Annotated[
        float | None, Option(help=f"Exit with {TOO_SLOW} if the step's time is over this.")
    ] = None

    def __post_init__(self) -> None:
        if self.max_time_ms is not None and not self.max_time_ms > 0:
            raise LcmError(f"--max-time-ms must be above 0, not {self.max_time_ms:g}.")

    def enforce(self, cost: "Cost") -> None:
        if failures := self._failures(cost):
            print("lcm:", *failures.values(), file=sys.stderr)
            raise typer.Exit(min(failures))

    def _failures(self, cost: "Cost") -> dict[int, str]:
        from lcm.units import duration, size

        failures = {}
        if self.require_fit and not cost.fits:
            failures[DOES_NOT_FIT] = (
                f"It fails --require-fit ({cost.fit_verdict}): its headroom is {size(cost.headroom_bytes)}."
            )
        if self.max_time_ms is not None and cost.time_ms and cost.time_ms > self.max_time_ms:
            failures[TOO_SLOW] = (
                f"It fails --max-time-ms {self.max_time_ms:g}: it takes {duration(cost.time_ms)}."
            )
        return failures
