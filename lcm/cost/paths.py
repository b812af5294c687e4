"""Module paths, cut and folded so that a few rows can stand for a whole model."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

TOP_LEVEL = "(top level)"

_NUMBER = re.compile(r"(?<![^.])\d{1,18}(?![^.])")
_MOST_RUNS = 3
_LONGEST_NAME = 60


def cut(path: str, depth: int | None) -> str:
    return path if depth is None else ".".join(path.split(".")[:depth])


def folded(path: str) -> str:
    """ "layers.3.mlp" becomes "layers.*.mlp"."""
    return _NUMBER.sub("*", path)


def pattern_of(part: str) -> str | None:
    """One part of a path, or None for any number. A module may itself be called "*"."""
    return None if _NUMBER.fullmatch(part) else part


def shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def common_path(paths: Sequence[str]) -> str:
    """One name for paths that differ only in their numbers, such as "layers.[0-31].mlp"."""
    columns = map(set, zip(*(path.split(".") for path in paths), strict=True))
    return ".".join(each.pop() if len(each) == 1 else f"[{numbers_text(map(int, each))}]" for each in columns)


def numbers_text(numbers: Iterable[int]) -> str:
    """Such as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(texts if len(texts) <= _MOST_RUNS else [*texts[:2], "...", texts[-1]])


def main_paths(amounts: Mapping[str, float], count: int) -> dict[str, str]:
    """The row that each module counts under, in a table of its time or memory with room for `count` rows.

    If those would hold less than half of the whole, numbered blocks are summed by part, as in "layers.*.mlp".
    """
    rows = _cut_where_it_splits({path: path for path in amounts}, amounts)
    sums: dict[str, float] = defaultdict(float)
    for path, row in rows.items():
        sums[row] += amounts[path]
    if 2 * sum(sorted(sums.values(), reverse=True)[:count]) >= sum(sums.values()):
        return rows
    return _cut_where_it_splits({path: folded(path) for path in amounts}, amounts)


def _cut_where_it_splits(names: Mapping[str, str], amounts: Mapping[str, float]) -> dict[str, str]:
    """Cut at the first depth where no single module has submodules that hold most of the whole."""
    for depth in itertools.count(1):
        below: dict[str, float] = defaultdict(float)
        for path, name in names.items():
            if name.count(".") >= depth:
                below[cut(name, depth)] += amounts[path]
        if 2 * max(below.values(), default=0) <= sum(amounts.values()):
            break
    return {path: cut(name, depth) for path, name in names.items()}
