"""A cost's main figures in words and short tables, which the terminal, the notebook and the page all show."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lcm.cost.fit import fit_text
from lcm.cost.ops import GroupCost, main_modules
from lcm.text import notes, printable, table
from lcm.units import duration, percent, significant, size

if TYPE_CHECKING:
    from lcm.cost.cost import Cost

Row = tuple[str, ...]

TOP_LEVEL = "(top level)"
MOST_TABULATED_OPS = 500_000
"""The summary of a larger step has its totals alone, since the tables would take minutes."""
_TABLE_ROWS = 5
_LONGEST_NAME = 60
_BOUNDS = {
    "compute": "compute",
    "memory": "memory bandwidth",
    "host": "the host, which cannot issue ops faster",
}


@dataclass(frozen=True)
class Summary:
    title: str
    facts: list[tuple[str, str]]
    tables: list[list[Row]]
    """Each starts with its header. The first column is a name and the others are numbers."""
    reasons_title: str
    reasons: tuple[str, ...]

    def text(self, emphasise: Callable[[str], str] = str) -> str:
        """`emphasise` styles the headings, where the output is a terminal."""
        lines = [emphasise(printable(self.title)), textwrap.indent(table(self.facts, left=2), "  ")]
        # The tables are laid out as one, so that their columns line up.
        cells = [(_shortened(name), *numbers) for part in self.tables for name, *numbers in part]
        rows = iter(table(cells).split("\n"))
        for part in self.tables:
            lines += ["", f"  {emphasise(next(rows))}", *(f"  {next(rows)}" for _ in part[1:])]
        if self.reasons:
            lines += ["", emphasise(self.reasons_title), notes(self.reasons)]
        return "\n".join(lines)


def summarise(cost: "Cost") -> Summary:
    return Summary(
        title=f"{cost.name or 'The step'} on {cost.device or 'an unknown device'}",
        facts=[*_time_facts(cost), *_mode_facts(cost), *_memory_facts(cost)],
        tables=_tables(cost) if cost._op_count <= MOST_TABULATED_OPS else [],
        reasons_title="Uncertain" if cost.uncertain else "Notes",
        reasons=cost.reasons,
    )


def _tables(cost: "Cost") -> list[list[Any]]:
    modules = main_modules(cost.ops, _TABLE_ROWS)
    tables = [_costliest("module", modules), _costliest("op", cost.group_by("name"))]
    if len(phases := cost.group_by("phase")) > 1:
        tables.insert(0, _costliest("phase", phases))
    if set(modules) <= {""}:
        del tables[-2]
    return [rows for rows in tables if len(rows) > 1]


def _time_facts(cost: "Cost") -> list[tuple[str, str]]:
    if (time_ms := cost.time_ms) is None:
        return [("time", duration(None))]
    facts = [("time", f"{duration(time_ms)}, {time_ms.source}{', uncertain' if cost.uncertain else ''}")]
    if time_ms.value:
        unit = f"samples/s at batch {cost.batch_size:,}" if cost.batch_size else "steps/s"
        facts.append(("throughput", f"{significant((cost.batch_size or 1) * 1e3 / time_ms.value)} {unit}"))
    facts += [(name, str(each)) for name, each in (("loader", cost.loader), ("epoch", cost.epoch)) if each]
    if cost.bound:
        facts.append(("bound by", _BOUNDS[cost.bound]))
    return facts


def mode_text(compile_mode: str | None) -> str:
    if compile_mode is None:
        return "eager"
    return "compiled" if compile_mode == "default" else f"compiled ({compile_mode})"


def _mode_facts(cost: "Cost") -> list[tuple[str, str]]:
    return [] if cost.compiled is None else [("runs", mode_text(cost.compile_mode))]


def _memory_facts(cost: "Cost") -> list[tuple[str, str]]:
    peak = size(cost.peak_memory_bytes)
    if cost.peak_memory_bytes and (capacity := cost.capacity_bytes):
        peak += f", {percent(cost.peak_memory_bytes.value / capacity)} of {size(capacity)}"
    facts = [("peak memory", peak)]
    if cost.memory and (parts := [part for part in cost.memory.at_peak_bytes.items() if part[1]]):
        parts.sort(key=lambda part: -part[1])
        facts.append(
            ("at the peak", ", ".join(f"{kind.replace('_', ' ')} {size(n)}" for kind, n in parts[:4]))
        )
    if cost.reserved_memory_bytes:
        facts.append(("reserved", size(cost.reserved_memory_bytes)))
    if headroom := cost.headroom_bytes:
        facts.append(("fits", fit_text(headroom)))
    return facts


def _costliest(what: str, groups: dict[str, GroupCost]) -> list[Row]:
    timed = [(name, each.calls, ms) for name, each in groups.items() if (ms := float(each.time_ms or 0))]
    whole_ms = sum(time_ms for *_, time_ms in timed)
    if len(timed) > _TABLE_ROWS + 1:
        rest = timed[_TABLE_ROWS:]
        timed[_TABLE_ROWS:] = [
            (f"{len(rest):,} more", sum(row[1] for row in rest), sum(row[2] for row in rest))
        ]
    rows = [
        (name or TOP_LEVEL, duration(ms), percent(ms / whole_ms), f"{calls:,}") for name, calls, ms in timed
    ]
    return [(what, "device time", "share", "calls"), *rows]


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
