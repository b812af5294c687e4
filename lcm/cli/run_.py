"""`lcm run`: the cost of one step of an unchanged script."""

from typing import Annotated

from typer import Argument, Option

from lcm.cli.checks import CheckOptions
from lcm.cli.options import DeviceOption, PredictorOptions
from lcm.cli.output import OutputOptions
from lcm.errors import LcmError


def command(
    script: Annotated[
        list[str], Argument(metavar="-- SCRIPT [ARGUMENTS]", help="A Python file, or -m and a module.")
    ],
    device: DeviceOption,
    predicting: PredictorOptions,
    output: OutputOptions,
    checks: CheckOptions,
    timeout_s: Annotated[float, Option(help="Give up if the script has no step after so long.")] = 600,
) -> None:
    """Run a script without a GPU, and predict one of its steps. Its other code does run."""
    from lcm.devices import resolve_device

    spec = resolve_device(device)
    if not 0 < timeout_s < 1e6:
        raise LcmError(f"--timeout-s must be above 0 and below a million, not {timeout_s:g}.")

    from lcm.predictor.epochs import with_excess, with_loading
    from lcm.tracing.scripts import read_command, trace_script

    call, predictor = read_command(script), predicting.predictor(spec)
    step = trace_script(call, spec, timeout_s)
    cost = with_loading(with_excess(predictor.predict(step.graph), step), step, predictor)
    output.show(cost)
    checks.enforce(cost)
