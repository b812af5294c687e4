"""A graph's kernels and the edges between them, with repeats folded together.

A kernel has four neighbours: the kernel before it, the writers of its two largest inputs, and the first
reader of its result. Kernels with the same op and the same neighbours get the same answer from the network,
so they form one *site* and are computed once. A transformer's forty layers fold into one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lcm.analytic.work import work_of
from lcm.analytic.work.parts import parts_of
from lcm.graph import Graph, Op
from lcm.graph.kinds import COLLECTIVE_PREFIX
from lcm.graph.op import per_op

ABSENT = -1
EDGES = 4

# The columns of `Structure.sites`.
OP, NEIGHBOURS, DISTANCES, CALL = 0, slice(1, 5), slice(5, 7), 7
_READER = 4

# Reuse distances count half-octaves of bytes. No cache is told apart outside 128 KiB to 1 GiB.
_NEAREST, _FARTHEST = 34, 60


@dataclass(frozen=True)
class Structure:
    calls: list[Op]
    """The graph's distinct ops, views included."""
    node_calls: np.ndarray
    ops: list[Op]
    """The distinct parts of those that launch kernels."""
    sites: np.ndarray
    """(sites, 8): the op, its neighbours, and its two inputs' reuse distances. The last is the call whose
    workspace the site answers for, which only one of a call's parts does."""
    kernel_nodes: np.ndarray
    """The node of each kernel, in order."""
    kernel_sites: np.ndarray
    syncs: list[int]
    collectives: list[int]


class _Part(NamedTuple):
    """Its operands are given as places in the node's inputs followed by its outputs."""

    op: Op
    moved_bytes: int
    first: int
    second: int
    leads: bool


def structure_of(graph: Graph, *, split: bool) -> Structure:
    """With `split`, an op that a GPU runs as several calls has a kernel for each."""
    calls: dict[Op, int] = {}
    ops: dict[Op, int] = {}
    known: dict[int, tuple[int, list[tuple[int, _Part]]]] = {}  # by identity, which is quicker than a hash
    touched_at = [ABSENT] * len(graph.storages)
    writer: list[list[int] | None] = [None] * len(graph.storages)
    kernels: list[list[int]] = []
    node_calls, kernel_nodes, syncs, collectives = [], [], [], []
    clock, previous = 0, ABSENT

    for index, node in enumerate(graph.nodes):
        op = node.op
        if (entry := known.get(id(op))) is None:
            found = [(ops.setdefault(each.op, len(ops)), each) for each in (_split if split else _whole)(op)]
            entry = known[id(op)] = calls.setdefault(op, len(calls)), found
        call, parts = entry
        node_calls.append(call)
        if node.sync:
            syncs.append(index)
        if not parts:
            if op.name.startswith(COLLECTIVE_PREFIX):
                collectives.append(index)
            continue
        operands = node.inputs + node.outputs
        written = node.written
        for row, (_, moved_bytes, first, second, leads) in parts:
            kernel = [row, previous, ABSENT, ABSENT, ABSENT, ABSENT, ABSENT, call if leads else ABSENT]
            for slot, place in ((2, first), (3, second)):
                if place != ABSENT:
                    storage = operands[place]
                    if source := writer[storage]:
                        kernel[slot] = source[OP]
                        if source[_READER] == ABSENT:
                            source[_READER] = row
                    if touched_at[storage] != ABSENT:
                        kernel[slot + 3] = _distance(clock - touched_at[storage])
                    touched_at[storage] = clock
            if leads:
                for storage in node.inputs:
                    touched_at[storage] = clock
                for storage in written:
                    touched_at[storage], writer[storage] = clock, kernel
            kernels.append(kernel)
            kernel_nodes.append(index)
            clock += moved_bytes
            previous = row

    sites: dict[tuple[int, ...], int] = {}
    kernel_sites = [sites.setdefault(tuple(kernel), len(sites)) for kernel in kernels]
    table = np.array(list(sites), dtype=np.int32).reshape(-1, CALL + 1)
    if len(kernels) > 1:  # what is read for the first time was last read one whole step ago
        table[:, DISTANCES][table[:, DISTANCES] == ABSENT] = _distance(clock)
    ids, at = np.array([kernel_nodes, kernel_sites], np.int32)
    return Structure(
        list(calls), np.array(node_calls, np.int32), list(ops), table, ids, at, syncs, collectives
    )


def largest_inputs(op: Op) -> list[tuple[int, int]]:
    """(bytes, index) of the op's two largest inputs, padded with (0, ABSENT)."""
    # Of a convolution's input and weight, the gradient of one reads only the other.
    work = work_of(op)
    unread = {"fprop": 1, "dgrad": 1, "wgrad": 2}.get(work.detail) if work.backward else None
    sizes = [
        (spec.touched_bytes, index)
        for index, spec in enumerate(op.inputs)
        if not spec.host and index != unread
    ]
    return [*sorted(sizes, key=lambda pair: -pair[0]), (0, ABSENT), (0, ABSENT)][:2]


@per_op
def _whole(op: Op) -> tuple[_Part, ...]:
    work = work_of(op)
    tensors = (*op.inputs, *op.outputs)
    if work.kind in ("view", "collective") or (tensors and all(spec.host for spec in tensors)):
        return ()
    (_, first), (_, second) = largest_inputs(op)
    return (_Part(op, work.moved_bytes, first, second, True),)


@per_op
def _split(op: Op) -> tuple[_Part, ...]:
    if not _whole(op) or (parts := parts_of(op)) == (op,):
        return _whole(op)
    lead = next((part for part in parts if part.name == op.name), parts[-1])
    found = []
    for part in parts:
        (own,) = _whole(part) or _whole(op)
        if part.mutates:  # the bias, which is added to the result
            own = own._replace(first=len(op.inputs), second=ABSENT)
        elif part.name == "aten.clone":
            own = own._replace(first=op.inputs.index(part.inputs[0]))
        found.append(own._replace(leads=part is lead))
    return tuple(found)


def _distance(between_bytes: int) -> int:
    half_octaves = (between_bytes * between_bytes).bit_length()
    return _NEAREST if half_octaves < _NEAREST else _FARTHEST if half_octaves > _FARTHEST else half_octaves
