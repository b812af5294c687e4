"""`lcm devices`: the GPUs that lcm knows by name."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from lcm.cli.options import JsonOption

if TYPE_CHECKING:
    from lcm.devices import DeviceSpec

_COLUMNS = ("name", "full name", "memory", "GB/s", "fp32", "tf32", "fp16", "bf16", "fp8")


def command(
    name: Annotated[str | None, Argument(help="Show all that is known of this one device.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the GPUs that lcm knows by name, or show one device's spec."""
    from lcm.devices import resolve_device
    from lcm.devices.catalogue import catalogue
    from lcm.text import table

    if name is not None:
        fields = asdict(resolve_device(name))
        rows = [(field, _plain(value)) for field, value in fields.items() if value]
        print(json.dumps(fields, indent=2) if as_json else table(rows, left=2))
    elif as_json:
        print(json.dumps([asdict(spec) for spec in catalogue()], indent=2))
    else:
        print(table([_COLUMNS, *map(_row, catalogue())], left=2))
        print(
            "\nRates are dense TFLOP/s. This machine's devices are cpu and cuda:N. A .toml file adds a GPU."
        )


def _row(spec: "DeviceSpec") -> tuple[str, ...]:
    from lcm.units import size

    rates = (spec.fp32_tflops, spec.tf32_tflops, spec.fp16_tflops, spec.bf16_tflops, spec.fp8_tflops)
    return (
        spec.short_name,
        spec.name,
        size(spec.memory_bytes),
        f"{spec.memory_bandwidth_gb_s:,.0f}",
        *("-" if rate is None else f"{rate:,.1f}" for rate in rates),
    )


def _plain(value: object) -> str:
    if isinstance(value, tuple):
        return ("." if isinstance(value[0], int) else ", ").join(map(str, value))
    return f"{value:,g}" if isinstance(value, float) else str(value)
