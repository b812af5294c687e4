"""A cost as HTML: a short view for notebooks, and a whole page that has no script and loads nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import lcm
from lcm.cost import Cost, OpCost
from lcm.cost.ops import GroupCost
from lcm.cost.summary import TOP_LEVEL, Summary, summarise
from lcm.report.markup import Markup, table, tag
from lcm.report.plots import memory_plot, roofline_plot, shapes_text
from lcm.units import duration, percent, size

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_ROOFLINE_NOTE = "A larger circle takes more time. FLOPs outside matrix products are a rough count."
_DEEPEST = 24
_WIDEST_ROWS = 10


def notebook_html(cost: Cost) -> str:
    """The view sets no colours, so that it suits both the light and the dark theme of a notebook."""
    summary = summarise(cost)
    title = tag("p", tag("strong", summary.title))
    return str(tag("div", title, _facts(summary), _tables(summary), _reasons(summary)))


def page_html(cost: Cost) -> str:
    summary = summarise(cost)
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    made_by = f"lcm {lcm.__version__}" + (f", bundle {cost.bundle_hash}" if cost.bundle_hash else "")
    body = tag(
        "body",
        tag("h1", summary.title),
        _facts(summary),
        _reasons(summary),
        _section("Where the time goes", "", _tables(summary) if summary.tables else None),
        _section("Modules", "Open a module to see what is inside it.", _module_tree(cost.ops)),
        _section("Memory", _peak_note(cost), memory_plot(cost)),
        _section("Roofline", _ROOFLINE_NOTE, roofline_plot(cost)),
        _section("Where the uncertainty lies", "The ops with the widest intervals.", _widest(cost.ops)),
        tag("footer", f"Ranges are 90% intervals. Made by {made_by}."),
    )
    head = tag("head", _HEAD, tag("title", summary.title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _facts(summary: Summary) -> Markup:
    left = "text-align:left"
    rows = (tag("tr", tag("th", key, style=left), tag("td", text, style=left)) for key, text in summary.facts)
    return tag("table", tag("tbody", rows), class_="facts")


def _tables(summary: Summary) -> Markup:
    side_by_side = "display:flex;flex-wrap:wrap;gap:2em;align-items:start"
    return tag("div", map(table, summary.tables), style=side_by_side)


def _reasons(summary: Summary) -> Markup:
    if not summary.reasons:
        return Markup()
    items = (tag("li", reason) for reason in summary.reasons)
    return tag("div", tag("strong", summary.reasons_title), tag("ul", items), class_="reasons")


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


def _module_tree(ops: Sequence[OpCost]) -> Markup | None:
    if not (whole_ms := float(GroupCost.of(ops).time_ms or 0)):
        return None
    header = tag(
        "div", (tag("span", name) for name in ("module", "device time", "share", "calls", "outputs"))
    )
    return tag("div", header, _branches(ops, 0, whole_ms), class_="tree")


def _branches(ops: Sequence[OpCost], depth: int, whole_ms: float) -> Iterator[Markup]:
    """The modules at one level of the tree in the order that they run, then the level's own ops by name."""
    modules, own = defaultdict(list), defaultdict(list)
    for op in ops:
        if op.module and depth < _DEEPEST and len(path := op.module.split(".")) > depth:
            modules[path[depth]].append(op)
        elif float(op.time_ms or 0):
            own[op.name].append(op)
    for name, members in modules.items():
        group = GroupCost.of(members)
        row = tag("summary", _cells(name, group, depth, whole_ms))
        is_most = float(group.time_ms or 0) > whole_ms / 2
        yield tag("details", row, _branches(members, depth + 1, whole_ms), open="" if is_most else None)
    for name, members in own.items():
        yield tag("div", _cells(name, GroupCost.of(members), depth, whole_ms), class_="op")


def _cells(name: str, group: GroupCost, depth: int, whole_ms: float) -> list[Markup]:
    share = float(group.time_ms or 0) / whole_ms
    return [
        tag("span", name, style=f"padding-left:{depth}em"),
        tag("span", duration(group.time_ms)),
        tag("span", percent(share), class_="share", style=f"--share:{share:.1%}"),
        tag("span", f"{group.calls:,}"),
        tag("span", size(group.output_bytes and group.output_bytes.value)),
    ]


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
