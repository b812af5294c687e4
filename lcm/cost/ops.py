"""The cost of one op, and the sums of such costs by module, op name, op kind or phase."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from lcm.cost.estimate import Estimate, total
from lcm.cost.paths import cut, main_paths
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
    return _grouped((cut(getattr(op, key), depth), op) for op in ops)


def main_modules(ops: Sequence[OpCost], count: int) -> dict[str, GroupCost]:
    """The modules to list in a summary that has room for `count` of them, costliest first."""
    times_ms: dict[str, float] = defaultdict(float)
    for op in ops:
        times_ms[op.module] += float(op.time_ms or 0)
    rows = main_paths(times_ms, count)
    return _grouped((rows[op.module], op) for op in ops)


def _grouped(named: Iterable[tuple[str, OpCost]]) -> dict[str, GroupCost]:
    members = defaultdict(list)
    for name, op in named:
        members[name].append(op)
    groups = {name: GroupCost.of(group) for name, group in members.items()}
    return dict(sorted(groups.items(), key=lambda item: -float(item[1].time_ms or 0)))
