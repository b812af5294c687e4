"""What a script has done so far, and which stretches of it are its steps."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from lcm.tracing.tape import Allocation, Entry

BY_HAND = 0
"""In place of an optimizer's id, where a script changes its weights itself."""


@dataclass(eq=False)
class Lap:
    """A forward pass with its backward pass and any updates after it, or one call of a model without those.

    All numbers are places on the tape. A lap lasts until the next one starts.
    """

    start: int
    forward_end: int
    end: int
    """Of its backward pass."""
    batch_size: int | None
    marks: list[Hashable] = field(default_factory=list)
    """The optimizers that stepped, or the model that was called."""
    updated_at: int = 0


class Stretch(NamedTuple):
    """One step."""

    laps: Sequence[Lap]
    end: int

    @property
    def start(self) -> int:
        return self.laps[0].start


def first_cause(entries: Sequence[Entry], places: range, results: Iterable[Allocation]) -> int:
    """The earliest of `places` that makes something which leads to `results`, or else their end."""
    needed, since, first = set(results), places.start, places.stop
    for at in reversed(places):
        entry = entries[at]
        written = (*entry.outputs, *(entry.inputs[index] for index in entry.op.mutates))
        if any(each in needed and (each.allocated_at or 0) >= since for each in written):
            needed.update(entry.inputs)
            first = at
    while first > since and _views(entries[first - 1], needed):  # such as a weight's transpose
        first -= 1
    return first


def _views(entry: Entry, allocations: set[Allocation]) -> bool:
    return bool(entry.outputs) and not entry.op.mutates and {*entry.outputs} <= allocations & {*entry.inputs}


def training_steps(laps: Sequence[Lap], is_over: bool) -> list[Stretch]:
    """Each ends when the optimizer that steps least often has stepped."""
    counts = Counter(mark for lap in laps for mark in dict.fromkeys(lap.marks))
    repeated = [mark for mark, count in counts.items() if count > 1] or list(counts)
    if not repeated:
        return []
    last = min(reversed(repeated), key=counts.__getitem__)
    return _stretches(laps, [0, *(at + 1 for at, lap in enumerate(laps) if last in lap.marks)], is_over)


def repeated_laps(laps: Sequence[Lap], is_over: bool) -> list[Stretch]:
    """Each starts with the first model that is called as often as the one that does the most work."""
    counts, sizes = Counter[Hashable](), Counter[Hashable]()
    for lap in laps:
        counts[tuple(lap.marks)] += 1
        sizes[tuple(lap.marks)] += lap.end - lap.start
    if not laps:
        return []
    ((main, _),) = sizes.most_common(1)
    most = counts[main]
    first = next(marks for marks, count in counts.items() if count == most or count == most + 1 > 2)
    starts = [at for at, lap in enumerate(laps) if tuple(lap.marks) == first]
    is_whole = is_over and (len(starts) < 2 or len(laps) - starts[-1] >= starts[-1] - starts[-2])
    return _stretches(laps, [*starts, *[len(laps)] * is_whole], is_over)


def alike(steps: Sequence[Stretch], entries: Sequence[Entry]) -> list[Stretch]:
    """The steps that run the most common sequence of ops, whatever their shapes. Of rivals, the latest."""
    groups: dict[tuple[str, ...], list[Stretch]] = {}
    for step in reversed(steps):
        names = tuple(entry.op.name for entry in entries[step.start : step.end])
        groups.setdefault(names, []).insert(0, step)
    return max(groups.values(), key=len, default=[])


def _stretches(laps: Sequence[Lap], cuts: Sequence[int], is_over: bool) -> list[Stretch]:
    """The script's last step ends with its update, since what follows is no part of its loop."""
    ends = [*(lap.start for lap in laps), max(laps[-1].end, laps[-1].updated_at)]
    return [Stretch(laps[a:b], ends[b]) for a, b in pairwise(cuts) if b < len(laps) or is_over]
