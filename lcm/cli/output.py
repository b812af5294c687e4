"""How the commands show a cost: on stdout, and in the files that the user asks for."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lcm.cli.options import JsonOption

if TYPE_CHECKING:
    from lcm.cost import Cost


@dataclass(frozen=True)
class OutputOptions:
    as_json: JsonOption = False
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write one row for each op.")] = None
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained report page.")] = None
    timeline: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline that Perfetto opens.")] = (
        None
    )

    def show(self, cost: "Cost") -> None:
        from lcm.cost.summary import summarise

        files = [(self.csv, cost.to_csv), (self.html, cost.to_html), (self.timeline, cost.to_timeline)]
        for path, write in files:
            if path is not None:
                write(path)
        # typer.echo drops the styles if stdout is no terminal.
        if self.as_json:
            typer.echo(cost.to_json())
        else:
            typer.echo(summarise(cost).text(bold), err=any(is_stdout(path) for path, _ in files))


def is_stdout(path: Path | None) -> bool:
    """If a file goes there, what is meant for people goes to stderr, so that the file stays whole."""
    from lcm.files import descriptor_of

    return path is not None and descriptor_of(path) == 1


def bold(text: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else typer.style(text, bold=True)
