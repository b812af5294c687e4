"""The options that name several GPUs and what they cost."""

import re
from typing import Annotated

from typer import Option

from lcm.errors import LcmError

DevicesOption = Annotated[
    list[str],
    Option("--device", "--devices", "-d", metavar="NAME", help="Repeat it, use commas, or say all."),
]
PricesOption = Annotated[
    list[str] | None,
    Option("--price", metavar="NAME=PRICE", help="What an hour on one GPU costs. Repeat it."),
]


def listed(values: list[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def read_prices(values: list[str], only: str = "") -> dict[str, float]:
    """A price without a name is that of the `only` device."""
    for value in values:
        # A comma also parts one price from the next, as in 3090=1,4090=2.
        if re.search(r"\d,\d[^=,]*(,|$)", value):
            raise LcmError(
                f"Write the price in {value!r} with a decimal point and no comma, as in h100=2.50."
            )
    return dict(_price(text, only) for text in listed(values))


def _price(text: str, only: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    try:
        if name or only:
            return name or only, float(amount.strip().lstrip("$€£"))
    except ValueError:
        pass
    raise LcmError(f"A price looks like --price h100=2.50, not {text!r}.")
