"""A cost as HTML: a short view for notebooks, and a whole page that has no script and loads nothing."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import lcm
from lcm.cost import Cost, OpCost
from lcm.cost.change_summary import summarise_changes
from lcm.cost.changes import ChangesSince
from lcm.cost.fit import fit_clause
from lcm.cost.ops import GroupCost
from lcm.cost.paths import TOP_LEVEL
from lcm.cost.summary import LEADING_REASONS, Fact, Summary, more_notes, summarise
from lcm.report.markup import Markup, table, tag
from lcm.report.modules import memory_holders, module_tree
from lcm.report.plots import memory_plot, roofline_plot, shapes_text
from lcm.units import duration, percent, size

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_ROOFLINE_NOTE = "A larger circle takes more time. FLOPs outside matrix products are a rough count."
_TREE_NOTE = "Open a module to see what is inside it. Layers that are alike share a row, which has their sum."
_HOLDERS_NOTE = (
    "A module holds its weights, their gradients and optimizer state, and the tensors that it made. "
    f"The inputs and the temporaries of the loss and the optimizer count under {TOP_LEVEL}."
)
_ALARMS = {
    "does not fit": "background:#b3261e;color:#fff",
    "too close to call": "background:#f5c04a;color:#000",
}
"""They are set on the element, so that a notebook shows them too."""
_WIDEST_ROWS = 10


def notebook_html(cost: Cost) -> str:
    """Only an alarm sets colours, so that the view suits both the light and the dark theme of a notebook."""
    summary = summarise(cost)
    title = tag("p", tag("strong", summary.title))
    facts = _facts([*summary.question, *summary.verdict])
    return str(tag("div", title, _alarm(cost), facts, _tables(summary), _reasons(summary)))


def page_html(cost: Cost, changes: ChangesSince | None = None) -> str:
    summary = summarise(cost)
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    made_by = f"lcm {lcm.__version__}" + (f", bundle {cost.bundle_hash}" if cost.bundle_hash else "")
    body = tag(
        "body",
        tag("h1", summary.title),
        _alarm(cost),
        _facts([*summary.question, *summary.verdict, *summary.details]),
        _reasons(summary),
        _changes(changes) if changes else "",
        _section("Memory", _peak_note(cost), memory_plot(cost)),
        _section("What holds the memory at the peak", _HOLDERS_NOTE, memory_holders(cost)),
        _section("Where the time goes", "", _tables(summary) if summary.tables else None),
        _section("Modules", _TREE_NOTE, module_tree(cost)),
        _section("Roofline", _ROOFLINE_NOTE, roofline_plot(cost)),
        _section("Where the uncertainty lies", "The ops with the widest intervals.", _widest(cost.ops)),
        tag("footer", f"Ranges are 90% intervals. Made by {made_by}."),
    )
    verdict = f"{cost.fit_verdict}: ".capitalize() if cost.fit_verdict in _ALARMS else ""
    head = tag("head", _HEAD, tag("title", verdict + summary.title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _alarm(cost: Cost) -> Markup:
    verdict, headroom = cost.fit_verdict, cost.headroom_bytes
    if verdict not in _ALARMS or verdict is None or headroom is None:
        return Markup()
    words = f"In {size(cost.capacity_bytes)} of memory, the step {fit_clause(headroom)}."
    if verdict == "does not fit":
        words += " The times below are those that it would take with enough memory."
    heading = tag("strong", verdict.capitalize(), style="display:block;font-size:1.8em")
    style = f"{_ALARMS[verdict]};padding:0.7em 1em;margin:1em 0;border-radius:4px"
    return tag("div", heading, words, role="alert", style=style)


def _facts(facts: Sequence[Fact]) -> Markup:
    left = "text-align:left"
    rows = (
        tag("tr", tag("th", key, style=left), tag("td", text, style=left), data_fact=key)
        for key, text in facts
    )
    return tag("table", tag("tbody", rows), class_="facts")


def _changes(changes: ChangesSince) -> Markup:
    summary = summarise_changes(changes)
    parts = [_facts(summary.facts), *([table(summary.modules)] if summary.modules else [])]
    if summary.warnings:
        parts.append(tag("div", tag("strong", "Warnings"), _list(summary.warnings), class_="reasons"))
    return _section(summary.title, "", tag("div", parts, class_="changes"))


def _tables(summary: Summary) -> Markup:
    side_by_side = "display:flex;flex-wrap:wrap;gap:2em;align-items:start"
    return tag("div", map(table, summary.tables), style=side_by_side)


def _reasons(summary: Summary) -> Markup:
    if not summary.reasons:
        return Markup()
    leading, rest = summary.reasons[:LEADING_REASONS], summary.reasons[LEADING_REASONS:]
    folded = tag("details", tag("summary", more_notes(len(rest))), _list(rest)) if rest else ""
    return tag("div", tag("strong", summary.reasons_title), _list(leading), folded, class_="reasons")


def _list(sentences: Sequence[str]) -> Markup:
    return tag("ul", (tag("li", sentence) for sentence in sentences))


def _section(heading: str, note: str, content: Markup | None) -> Markup:
    if content is None:
        return Markup()
    return tag("section", tag("h2", heading), tag("p", note) if note else "", content)


def _peak_note(cost: Cost) -> str:
    peak_op = cost.memory and cost.memory.peak_op
    for op in cost.ops:
        if op.id == peak_op:
            return f"The peak comes in {op.name} (op {op.id:,}, {op.phase}) of {op.module or TOP_LEVEL}."
    return ""


def _widest(ops: Sequence[OpCost]) -> Markup | None:
    """A table of the ops whose intervals add most to the width of the step's interval."""
    alike = defaultdict(list)
    for op in ops:
        alike[op.name, op.shapes].append(op)
    times = [(key, len(members), GroupCost.of(members).time_ms) for key, members in alike.items()]
    widths = [(ms.high - ms.low, key, calls, ms) for key, calls, ms in times if ms and ms.high > ms.low]
    if not widths:
        return None
    whole_width = sum(width for width, *_ in widths)
    widths.sort(key=lambda row: -row[0])
    rows = [
        (name, shapes_text(shapes), time.source, f"{calls:,}", duration(time), percent(width / whole_width))
        for width, (name, shapes), calls, time in widths[:_WIDEST_ROWS]
    ]
    return table([("op", "inputs", "source", "calls", "device time", "of the width"), *rows], left=3)
