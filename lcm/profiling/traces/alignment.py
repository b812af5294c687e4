"""Which of a graph's nodes is which of the ops that a profiler saw its program run."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

from lcm.graph import Graph
from lcm.graph.kinds import is_free

_FARTHEST = 400
"""The most calls that may be skipped to bring the two sequences back in step."""
_CONFIRMING = 3


def working_names(graph: Graph) -> set[str]:
    """The `plain_name` of each op that gives the device work."""
    return {plain_name(node.name) for node in graph.nodes if not is_free(node.op)}


def align(graph: Graph, calls: Sequence[tuple[str, tuple[int, ...] | None]]) -> dict[int, int]:
    """The index in `calls` of each node that is found there. A call is a name and its first input's shape."""
    working = [index for index, node in enumerate(graph.nodes) if not is_free(node.op)]
    traced = []
    for op in (graph.nodes[index].op for index in working):
        first = op.tensor(op.args[0][0]) if op.args else None
        traced.append((plain_name(op.name), (first and first.shape) or None))
    pairs = _pairs(traced, [(plain_name(name), shape or None) for name, shape in calls])
    return {working[left]: right for left, right in pairs.items()}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Autograd works in place where it can, which a trace cannot always tell."""
    name = name.replace("::", ".").rstrip("_")
    return "aten.index_put" if name == "aten._index_put_impl" else name


def _pairs(left: Sequence[Hashable], right: Sequence[Hashable]) -> dict[int, int]:
    """Pairs of equal items, in order. Where they differ, it skips as few as it can."""
    pairs, i, j = {}, 0, 0
    while i < len(left) and j < len(right):
        if left[i] == right[j]:
            pairs[i] = j
            i, j = i + 1, j + 1
            continue
        skips = (
            (i + skip, j + total - skip)
            for total in range(1, _FARTHEST)
            for skip in range(total + 1)
            # Layers repeat, so a longer jump needs more evidence.
            if (length := 1 if total <= 2 else _CONFIRMING)
            and (ahead := left[i + skip : i + skip + length])
            and ahead == right[j + total - skip : j + total - skip + length]
        )
        i, j = next(skips, (i + 1, j + 1))
    return pairs
