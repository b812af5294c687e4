"""The cost of one op, and the sums of such costs by module, op name, op kind or phase."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from lcm.cost.estimate import Estimate, total
from lcm.errors import LcmError, unknown

Key = Literal["module", "name", "kind", "phase"]


@dataclass(frozen=True, slots=True)
class OpCost:
    """One op in its context. What is not known is None."""

    id: int
    name: str
    module: str
    phase: str
    time_ms: Estimate | None
    """The time that it takes on the device."""
    host_time_ms: Estimate | None
    output_bytes: Estimate | None
    workspace_bytes: Estimate | None
    kind: str = "other"
    flops: float | None = None
    moved_bytes: float | None = None
    input_bytes: int | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of its inputs."""
    dtype: str | None = None
    """The dtype of its first input, or of its result if it has no input."""
    sync: bool = False
    """The host waits here until the device has caught up."""


@dataclass(frozen=True, slots=True)
class GroupCost:
    """Several ops together. A sum covers the ops whose value is known, and is None if none is."""

    calls: int
    time_ms: Estimate | None
    host_time_ms: Estimate | None
    output_bytes: Estimate | None

    @classmethod
    def of(cls, ops: Sequence[OpCost]) -> "GroupCost":
        return cls(
            len(ops),
            total(op.time_ms for op in ops),
            total(op.host_time_ms for op in ops),
            total(op.output_bytes for op in ops),
        )


def group_by(ops: Iterable[OpCost], key: Key, depth: int | None = None) -> dict[str, GroupCost]:
    if key not in get_args(Key):
        raise unknown("grouping", str(key), get_args(Key))
    if depth is not None and (key != "module" or depth < 1):
        raise LcmError(f'depth={depth!r} must be 1 or more, and goes with "module" alone.')
    return _grouped((_cut(getattr(op, key), depth), op) for op in ops)


def main_modules(ops: Sequence[OpCost], count: int) -> dict[str, GroupCost]:
    """The modules to list in a summary that has room for `count` of them, costliest first.

    If those would hold less than half of the time, numbered blocks are summed by part, as in "layers.*.mlp".
    """
    groups = _grouped_where_time_splits([(op.module, op) for op in ops])
    times_ms = [float(group.time_ms or 0) for group in groups.values()]
    if 2 * sum(times_ms[:count]) >= sum(times_ms):
        return groups
    return _grouped_where_time_splits([(re.sub(r"(?<![^.])\d+(?![^.])", "*", op.module), op) for op in ops])


def _grouped_where_time_splits(named: Sequence[tuple[str, OpCost]]) -> dict[str, GroupCost]:
    """Group at the first depth where no single module has submodules that hold most of the time."""
    times_ms: dict[str, float] = defaultdict(float)
    for path, op in named:
        times_ms[path] += float(op.time_ms or 0)
    for depth in itertools.count(1):
        children_ms: dict[str, float] = defaultdict(float)
        for path, time_ms in times_ms.items():
            if path.count(".") >= depth:
                children_ms[_cut(path, depth)] += time_ms
        if 2 * max(children_ms.values(), default=0) <= sum(times_ms.values()):
            break
    return _grouped((_cut(path, depth), op) for path, op in named)


def _grouped(named: Iterable[tuple[str, OpCost]]) -> dict[str, GroupCost]:
    members = defaultdict(list)
    for name, op in named:
        members[name].append(op)
    groups = {name: GroupCost.of(group) for name, group in members.items()}
    return dict(sorted(groups.items(), key=lambda item: -float(item[1].time_ms or 0)))


def _cut(path: str, depth: int | None) -> str:
    return path if depth is None else ".".join(path.split(".")[:depth])
