"""The kernels of graphs and the edges between them, with repeats folded together.

A kernel has four neighbours: the kernel before it, the writers of its two largest inputs, and the first
reader of its result. Kernels with the same op and the same neighbours get the same answer from the network,
so they form one *site* and are computed once. A transformer's forty layers fold into one.

Many graphs are laid end to end and worked on as one, since each NumPy call has a price of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from lcm.graph import Graph, Op
from lcm.model.kernels import ABSENT, separate, whole

EDGES = 4

# The columns of `Structure.sites`.
OP, NEIGHBOURS, DISTANCES, CALL = 0, slice(1, 5), slice(5, 7), 7

# Reuse distances count half-octaves of bytes. No cache is told apart outside 128 KiB to 1 GiB.
_NEAREST, _FARTHEST = 34, 60
_FAR_BYTES = 2**31

# What a kernel does to a storage, in the order in which it happens.
_READS_FIRST, _READS_SECOND, _TOUCHES, _WRITES = range(4)


@dataclass(frozen=True)
class Structure:
    """Of one graph. Graphs that were taken together share their `calls` and their `ops`."""

    calls: list[Op]
    """The distinct ops of the nodes, views included."""
    ops: list[Op]
    """The distinct ops of the kernels."""
    own_calls: list[int]
    """The index in `calls` of each of the graph's own `nodes.ops`."""
    sites: np.ndarray
    """(sites, 8): the op, its neighbours, and its two inputs' reuse distances. The last is the call whose
    workspace the site answers for, which only one of a call's parts does."""
    kernel_nodes: np.ndarray
    """The node of each kernel, in order."""
    kernel_sites: np.ndarray


class _Kernels(NamedTuple):
    node: np.ndarray
    op: np.ndarray
    moved_bytes: np.ndarray
    first: np.ndarray
    second: np.ndarray
    leads: np.ndarray


def structures_of(graphs: Sequence[Graph], *, split: bool) -> list[Structure]:
    """With `split`, an op that a GPU runs as several calls has a kernel for each."""
    numbers: dict[Op, int] = {}
    own_calls = [[numbers.setdefault(op, len(numbers)) for op in graph.nodes.ops] for graph in graphs]
    node_calls = [np.array(own, int)[graph.nodes.op] for own, graph in zip(own_calls, graphs, strict=True)]
    calls, call = list(numbers), np.concatenate(node_calls)
    ops, kernels = _kernels(calls, call, split)
    first_node = np.cumsum([0, *map(len, graphs)])
    graph = np.searchsorted(first_node, kernels.node, "right") - 1
    first_kernel = np.searchsorted(kernels.node, first_node)

    neighbours, distances = _edges(kernels, *_accesses(graphs, calls, call, kernels))
    neighbours[0, np.diff(graph, prepend=-1) > 0] = ABSENT
    # What is read for the first time was last read one whole step ago.
    whole_step = np.where(
        np.diff(first_kernel) > 1, _distance(np.bincount(graph, kernels.moved_bytes, len(graphs))), ABSENT
    )
    table = np.empty((len(graph), 1 + CALL + 1), ">i4")  # Big-endian, so that rows sort as their bytes do.
    table.T[:] = [
        graph,
        kernels.op,
        *np.where(neighbours == ABSENT, ABSENT, kernels.op[neighbours]),
        *np.where(distances == ABSENT, whole_step[graph], distances),
        np.where(kernels.leads, call[kernels.node], ABSENT),
    ]
    _, example, site = np.unique(table.view(f"V{table.itemsize * table.shape[1]}")[:, 0], True, True)
    sites, first_site = (
        table[example, 1:].astype(np.int32),
        np.searchsorted(graph[example], range(len(graphs) + 1)),
    )
    nodes, site = (
        (kernels.node - first_node[graph]).astype(np.int32),
        (site - first_site[graph]).astype(np.int32),
    )
    return [
        Structure(calls, ops, own, sites[low:high], nodes[start:end], site[start:end])
        for own, (low, high), (start, end) in zip(
            own_calls, pairwise(first_site.tolist()), pairwise(first_kernel.tolist()), strict=True
        )
    ]


def starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges that begin at `first` and have so many numbers, one after another."""
    return (first - starts(counts)).repeat(counts) + np.arange(counts.sum())


def _kernels(calls: list[Op], call: np.ndarray, split: bool) -> tuple[list[Op], _Kernels]:
    """The distinct ops of the kernels, and every kernel in the order of its launch."""
    numbers: dict[Op, int] = {}
    by_call = list(map(separate if split else whole, calls))
    rows = [
        (numbers.setdefault(part.op or op, len(numbers)), *part[2:6])
        for op, parts in zip(calls, by_call, strict=True)
        for part in parts
    ]
    counts = np.array([*map(len, by_call)], int)
    table = np.fromiter(chain(*rows), float).reshape(-1, 5).T
    parts = np.minimum(table, _FAR_BYTES).astype(int).take(ranges(starts(counts)[call], counts[call]), 1)
    return list(numbers), _Kernels(np.arange(len(call)).repeat(counts[call]), *parts)


def _accesses(
    graphs: Sequence[Graph], calls: list[Op], call: np.ndarray, kernels: _Kernels
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The storage, the kernel and the kind of each access to memory, sorted in that order."""
    first_storage = np.cumsum([0, *(len(graph.storages) for graph in graphs)]).tolist()
    storages = np.concatenate([graph.nodes.operands + first for graph, first in zip(graphs, first_storage)])  # noqa: B905
    kinds = [_operand_kinds(len(op.inputs), len(op.outputs), op.aliases, op.mutates) for op in calls]
    arity = np.array([*map(len, kinds)], int)
    first_operand = starts(arity[call])[kernels.node]

    leading, (first, second) = (
        kernels.leads.nonzero()[0],
        ((each != ABSENT).nonzero()[0] for each in (kernels.first, kernels.second)),
    )
    own_call = call[kernels.node[leading]]
    counts = arity[own_call]
    places = [
        (first_operand + kernels.first)[first],
        (first_operand + kernels.second)[second],
        ranges(first_operand[leading], counts),
    ]
    kind = np.frombuffer(b"".join(kinds), np.int8)[ranges(starts(arity)[own_call], counts)]
    events = np.concatenate(
        [4 * first + _READS_FIRST, 4 * second + _READS_SECOND, 4 * leading.repeat(counts) + kind]
    )
    events |= storages[np.concatenate(places)].astype(int) << 32
    events.sort()
    return events >> 32, events >> 2 & 2**30 - 1, events & 3


@lru_cache(maxsize=1024)
def _operand_kinds(
    inputs: int, outputs: int, aliases: tuple[tuple[int, int], ...], mutates: tuple[int, ...]
) -> bytes:
    kinds = [_TOUCHES] * inputs + [_WRITES] * outputs
    for output, _ in aliases:
        kinds[inputs + output] = _TOUCHES
    for index in mutates:
        kinds[index] = _WRITES
    return bytes(kinds)


def _edges(
    kernels: _Kernels, storage: np.ndarray, kernel: np.ndarray, kind: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(4, kernels): each kernel's neighbours. (2, kernels): the reuse distances of its two inputs."""
    count, reads = len(kernels.node), (kind <= _READS_SECOND).nonzero()[0]
    neighbours, distances = np.full((EDGES, count), ABSENT), np.full((2, count), ABSENT)
    neighbours[0] = np.arange(count) - 1

    last_write = np.maximum.accumulate(np.where(kind == _WRITES, np.arange(len(kind)), -1))[reads]
    is_fed = (last_write >= 0) & (storage[last_write] == storage[reads])
    writer, reader = kernel[last_write[is_fed]], kernel[reads[is_fed]]
    neighbours[1 + kind[reads[is_fed]], reader] = writer
    first_reader = np.full(count, count)
    np.minimum.at(first_reader, writer, reader)
    neighbours[3] = np.where(first_reader < count, first_reader, ABSENT)

    again = reads[(reads > 0) & (storage[reads - 1] == storage[reads])]
    clock = starts(kernels.moved_bytes)
    distances[kind[again], kernel[again]] = _distance(clock[kernel[again]] - clock[kernel[again - 1]])
    return neighbours, distances


def _distance(between_bytes: np.ndarray) -> np.ndarray:
    _, half_octaves = np.frexp(np.square(between_bytes, dtype=float))
    return np.minimum(np.maximum(half_octaves, _NEAREST), _FARTHEST)
