"""`lcm compare`: one program on several GPUs."""

import json
import re
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lcm.cli.options import JsonOption, PredictorOptions, ProgramArgument, ProgramOptions
from lcm.errors import LcmError

if TYPE_CHECKING:
    from lcm.graph import Graph
    from lcm.planning.comparing import Quote
    from lcm.predictor import Predictor

FORMAT = "lcm-comparison"
VERSION = 1
_ANSWERS = {"fits": "yes", "does not fit": "no", "too close to call": "too close to call", None: "no"}
_LARGEST = 2**20


class Dimension(StrEnum):
    batch = "batch"
    seq = "seq"


def command(
    program: ProgramArgument,
    devices: Annotated[
        list[str],
        Option("--device", "--devices", "-d", metavar="NAME", help="Repeat it, or use commas: a100,h100."),
    ],
    options: ProgramOptions,
    predicting: PredictorOptions,
    samples: Annotated[float | None, Option(min=0, help="The job's size in samples, for its hours.")] = None,
    tokens: Annotated[float | None, Option(min=0, help="The job's size in tokens, such as 2e9.")] = None,
    prices: Annotated[
        list[str] | None,
        Option("--price", metavar="NAME=PRICE", help="What an hour on a device costs. Repeat it."),
    ] = None,
    largest: Annotated[Dimension | None, Option(help="Use the largest that fits each device.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare one program across GPUs: time, throughput, fit, and the hours and money for a job."""
    hourly = _prices(prices or [])
    if largest and getattr(options, largest) is not None:
        raise LcmError(f"--largest {largest} finds the size, so leave out --{largest}.")

    from lcm.planning import largest_fit
    from lcm.planning.comparing import quotes, resolve_devices

    specs = resolve_devices(_listed(devices))
    sizes: dict[str, int] = {}

    def graph_on(predictor: "Predictor") -> "Graph":
        device = predictor.device
        if largest is None:
            return options.graph(program, device)

        def sized(size: int) -> "Graph":
            chosen = replace(options, batch=size) if largest == "batch" else replace(options, seq=size)
            return chosen.graph(program, device)

        sizes[device.name] = largest_fit(sized, at_most=_LARGEST, predictor=predictor).size
        return sized(sizes[device.name])

    found = quotes(graph_on, specs, predicting.predictor(specs[0]), samples, tokens, hourly)
    if as_json:
        rows = [{**quote.to_dict(), "largest": sizes.get(quote.device.name)} for quote in found]
        print(json.dumps({"format": FORMAT, "version": VERSION, "devices": rows}, indent=2))
    else:
        print(_text(found, largest, sizes))


def _listed(values: list[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def _prices(values: list[str]) -> dict[str, float]:
    for value in values:
        # A comma also parts one price from the next, as in 3090=1,4090=2.
        if re.search(r"\d,\d[^=,]*(,|$)", value):
            raise LcmError(
                f"Write the price in {value!r} with a decimal point and no comma, as in h100=2.50."
            )
    return dict(map(_price, _listed(values)))


def _price(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    try:
        if name:
            return name, float(amount.strip().lstrip("$€£"))
    except ValueError:
        pass
    raise LcmError(f"A price looks like --price h100=2.50, not {text!r}.")


def _text(found: list["Quote"], largest: Dimension | None, sizes: dict[str, int]) -> str:
    from lcm.cost.summary import mode_text
    from lcm.text import notes, table
    from lcm.units import duration, size

    columns: dict[str, list[object]] = {
        "device": [quote.device.short_name for quote in found],
        str(largest): [sizes.get(quote.device.name) for quote in found],
        "step": [quote.cost and duration(quote.cost.time_ms) for quote in found],
        "samples/s": [quote.samples_per_s for quote in found],
        "tokens/s": [quote.tokens_per_s for quote in found],
        "peak memory": [quote.cost and size(float(quote.cost.peak_memory_bytes or 0)) for quote in found],
        "fits": [_ANSWERS[quote.cost.fit_verdict if quote.cost else None] for quote in found],
        "hours": [quote.hours for quote in found],
        "money": [quote.money for quote in found],
    }
    if any(columns["tokens/s"]):
        del columns["samples/s"]
    shown = [
        [title, *("-" if cell is None else str(cell) for cell in cells)]
        for title, cells in columns.items()
        if any(cell is not None for cell in cells)
    ]
    concerns: dict[str, list[str]] = {}
    for quote in found:
        cost = quote.cost
        for reason in (
            (f"The step is {mode_text(cost.compile_mode)}.", *cost.reasons) if cost else (str(quote.error),)
        ):
            concerns.setdefault(reason, []).append(quote.device.short_name)
    remarks = [
        text if len(names) == len(found) else f"{', '.join(names)}: {text}"
        for text, names in concerns.items()
    ]
    return "\n\n".join(filter(None, [table(list(zip(*shown, strict=True))), notes(remarks)]))
