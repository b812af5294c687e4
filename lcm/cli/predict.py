"""`lcm predict`: the cost of one program on one device."""

from lcm.cli.checks import CheckOptions
from lcm.cli.options import DeviceOption, PredictorOptions, ProgramArgument, ProgramOptions
from lcm.cli.output import OutputOptions

_ADVICE = "`lcm advise`, with the same program and step options, finds the fastest ways to make it fit."


def command(
    program: ProgramArgument,
    device: DeviceOption,
    options: ProgramOptions,
    predicting: PredictorOptions,
    output: OutputOptions,
    checks: CheckOptions,
) -> None:
    """Predict the time and memory of one step."""
    from lcm.devices import resolve_device

    # A misspelt name is refused before torch is imported.
    predictor = predicting.predictor(resolve_device(device))
    cost = options.call(predictor.predict, program)
    output.show(cost, _ADVICE if cost.fits is False else None)
    checks.enforce(cost)
