"""The kernels of graphs and the edges between them, with repeats folded together.

A kernel has four neighbours: the kernel before it, the writers of its two largest inputs, and the first
reader of its result. Kernels with the same op and the same neighbours get the same answer from the network,
so they form one *site* and are computed once. All but the first and last of a transformer's layers fold
into one.

A *call* is a node's op, and a kernel's op is the call itself or one of its parts. A convolution with a bias
and then a relu are two calls and three kernels, since torch adds the bias with a kernel of its own.

Many graphs are laid end to end and worked on as one, since each NumPy call has a price of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, pairwise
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
    calls, call_of_node = list(numbers), np.concatenate(node_calls)
    ops, kernels = _kernels(calls, call_of_node, split)
    first_node = np.array([0, *accumulate(map(len, graphs))])
    graph = first_node.searchsorted(kernels.node, "right") - 1
    edges = _edges(kernels, *_accesses(graphs, calls, call_of_node, kernels))
    table, site = _sites(graph, kernels, *edges, np.where(kernels.leads, call_of_node[kernels.node], ABSENT))

    first_site, first_kernel = (each.searchsorted(range(len(graphs) + 1)) for each in (table[:, 0], graph))
    nodes, site = np.array([kernels.node - first_node[graph], site - first_site[graph]], np.int32)
    bounds = zip(own_calls, pairwise(first_site.tolist()), pairwise(first_kernel.tolist()), strict=True)
    return [
        Structure(calls, ops, own, table[low:high, 1:], nodes[start:end], site[start:end])
        for own, (low, high), (start, end) in bounds
    ]


def starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges that begin at `first` and have so many numbers, one after another."""
    return (first - starts(counts)).repeat(counts) + np.arange(counts.sum())


def _kernels(calls: list[Op], call_of_node: np.ndarray, split: bool) -> tuple[list[Op], _Kernels]:
    """The distinct ops of the kernels, and every kernel in the order of its launch."""
    numbers: dict[Op, int] = {}
    by_call = list(map(separate if split else whole, calls))
    rows = [
        (
            numbers.setdefault(part.op or op, len(numbers)),
            part.moved_bytes,
            part.first,
            part.second,
            part.leads,
        )
        for op, parts in zip(calls, by_call, strict=True)
        for part in parts
    ]
    counts = np.array([*map(len, by_call)], int)
    table = np.fromiter(chain(*rows), float).reshape(-1, 5).T
    launched = counts[call_of_node]
    parts = np.minimum(table, _FAR_BYTES).astype(int).take(ranges(starts(counts)[call_of_node], launched), 1)
    return list(numbers), _Kernels(np.arange(len(launched)).repeat(launched), *parts)


def _accesses(
    graphs: Sequence[Graph], calls: list[Op], call_of_node: np.ndarray, kernels: _Kernels
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The storage, the kernel and the kind of each access to memory, sorted in that order."""
    first_storages = accumulate((len(graph.storages) for graph in graphs), initial=0)
    storages = np.concatenate([graph.nodes.operands + next(first_storages) for graph in graphs], dtype=int)
    kinds = [_operand_kinds(len(op.inputs), len(op.outputs), op.aliases, op.mutates) for op in calls]
    arity = np.array([*map(len, kinds)], int)
    first_operand = starts(arity[call_of_node])[kernels.node]

    # An access is one integer, so that they sort fast: the storage above the kernel above the kind.
    accesses = []
    for operand, kind in ((kernels.first, _READS_FIRST), (kernels.second, _READS_SECOND)):
        (readers,) = (operand != ABSENT).nonzero()
        accesses.append(storages[(first_operand + operand)[readers]] << 32 | readers << 2 | kind)
    (leaders,) = kernels.leads.nonzero()
    own_call = call_of_node[kernels.node[leaders]]
    counts = arity[own_call]
    own_kinds = np.frombuffer(b"".join(kinds), np.int8)[ranges(starts(arity)[own_call], counts)]
    own_storages = storages[ranges(first_operand[leaders], counts)]
    accesses.append(own_storages << 32 | leaders.repeat(counts) << 2 | own_kinds)
    packed = np.sort(np.concatenate(accesses))
    return packed >> 32, (packed >> 2) & (2**30 - 1), packed & 3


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


def _sites(
    graph: np.ndarray, kernels: _Kernels, neighbours: np.ndarray, distances: np.ndarray, led_call: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of the kernels, each led by its graph, and the row of each kernel."""
    neighbours[0, 1:][graph[1:] != graph[:-1]] = ABSENT
    # What is read for the first time was last read one whole step ago.
    whole_step = np.where(np.bincount(graph) > 1, _distance(np.bincount(graph, kernels.moved_bytes)), ABSENT)
    neighbours = np.where(neighbours == ABSENT, ABSENT, kernels.op[neighbours])
    distances = np.where(distances == ABSENT, whole_step[graph], distances)
    # Big-endian rows sort as their bytes do, so each can be compared as one value.
    table = np.array([graph, kernels.op, *neighbours, *distances, led_call], ">i4").T.copy()
    rows = table.view(f"V{table.itemsize * table.shape[1]}")[:, 0]
    _, example, site = np.unique(rows, return_index=True, return_inverse=True)
    return table[example].astype(np.int32), site


def _distance(between_bytes: np.ndarray) -> np.ndarray:
    _, half_octaves = np.frexp(np.square(between_bytes, dtype=float))
    return np.minimum(np.maximum(half_octaves, _NEAREST), _FARTHEST)
