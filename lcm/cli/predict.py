"""`lcm predict`: the cost of one program on one device."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lcm.cli.options import DeviceOption, PredictorOptions, ProgramArgument, ProgramOptions
from lcm.cli.output import OutputOptions
from lcm.errors import LcmError

if TYPE_CHECKING:
    from lcm.cost import Cost

DOES_NOT_FIT = 3
TOO_SLOW = 4


def command(
    program: ProgramArgument,
    device: DeviceOption,
    options: ProgramOptions,
    predicting: PredictorOptions,
    output: OutputOptions,
    require_fit: Annotated[
        bool, Option("--require-fit", help=f"Exit with {DOES_NOT_FIT} unless it surely fits.")
    ] = False,
    max_time_ms: Annotated[
        float | None, Option(help=f"Exit with {TOO_SLOW} if the step's time is over this.")
    ] = None,
) -> None:
    """Predict the time and memory of one step."""
    from lcm.devices import resolve_device

    if max_time_ms is not None and not max_time_ms > 0:
        raise LcmError(f"--max-time-ms must be above 0, not {max_time_ms:g}.")
    # A misspelt name is refused before torch is imported.
    predictor = predicting.predictor(resolve_device(device))
    cost = options.call(predictor.predict, program)
    output.show(cost)
    if failures := _failed_checks(cost, require_fit, max_time_ms):
        print("lcm:", *failures.values(), file=sys.stderr)
        raise typer.Exit(min(failures))


def _failed_checks(cost: "Cost", require_fit: bool, max_time_ms: float | None) -> dict[int, str]:
    from lcm.units import duration, size

    failures = {}
    if require_fit and not cost.fits:
        failures[DOES_NOT_FIT] = (
            f"It fails --require-fit ({cost.fit_verdict}): its headroom is {size(cost.headroom_bytes)}."
        )
    if max_time_ms is not None and cost.time_ms and cost.time_ms > max_time_ms:
        failures[TOO_SLOW] = f"It fails --max-time-ms {max_time_ms:g}: it takes {duration(cost.time_ms)}."
    return failures
