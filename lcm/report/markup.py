"""HTML and SVG built from calls, so that a user's text can never become markup."""

import html
from collections.abc import Iterable, Sequence

from lcm.text import printable


class Markup(str):
    """Text that is markup already. Any other text is escaped where it enters a tag."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """One element. In an attribute's name `_` stands for `-`, and is dropped at the end: `class_`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    content = "".join(part if isinstance(part, Markup) else html.escape(printable(part)) for part in parts)
    return Markup(f"<{name}{written}>{content}</{name}>")


def table(rows: Sequence[Sequence[str]], left: int = 1) -> Markup:
    """A header and its rows. The first `left` columns hold names, and the others numbers."""

    def row(cell_tag: str, cells: Sequence[str]) -> Markup:
        sides = ["left"] * left + ["right"] * (len(cells) - left)
        return tag(
            "tr", (tag(cell_tag, c, style=f"text-align:{s}") for c, s in zip(cells, sides, strict=True))
        )

    return tag(
        "table", tag("thead", row("th", rows[0])), tag("tbody", (row("td", cells) for cells in rows[1:]))
    )


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else html.escape(str(value))
