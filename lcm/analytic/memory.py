"""A step's memory, replayed from the lifetimes of its storages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, get_args

import numpy as np

from lcm.analytic.allocator import BLOCK_BYTES, MIB, SMALL_BYTES, BlockPool, segment_bytes
from lcm.analytic.workspace.cuda import cublas_workspaces
from lcm.analytic.workspace.kernels import resident_threads
from lcm.cost import MemoryProfile
from lcm.devices import DeviceSpec
from lcm.graph import Graph, StorageKind

WORKSPACE = "workspace"
KINDS = (*get_args(StorageKind), WORKSPACE)

Allocation = tuple[int, str, int | None, int | None, str, bool, object]
"""The fields of a `Storage`, whose kind may be WORKSPACE too."""


@dataclass(frozen=True, slots=True)
class MemoryReplay:
    """The memory of a step that has run before, so that the allocator's cache is warm."""

    peak_bytes: int
    """What ``max_memory_allocated()`` would say."""
    reserved_bytes: int
    """What ``max_memory_reserved()`` would say on a device with room to spare. On a CPU, the peak."""
    _op_count: int = field(repr=False)
    _allocations: Sequence[Allocation] = field(repr=False)
    _granted_bytes: Sequence[int] = field(repr=False)

    def profile(self) -> MemoryProfile:
        """Where the memory goes, op by op."""
        # Column 0 is the moment before the first op, and the last column the moment after the last.
        changes = {kind: [0] * (self._op_count + 2) for kind in KINDS}
        for size, (_, kind, first, last, *_) in zip(self._granted_bytes, self._allocations, strict=True):
            changes[kind][0 if first is None else first + 1] += size
            changes[kind][-1 if last is None else last + 2] -= size
        held = np.cumsum(list(changes.values()), axis=1)[:, :-1]
        peak = int(held.sum(axis=0).argmax())
        return MemoryProfile(
            peak_op=peak - 1 if peak else None,
            at_peak_bytes=dict(zip(KINDS, held[:, peak].tolist(), strict=True)),
            timeline_bytes=dict(zip(KINDS, held[:, 1:].tolist(), strict=True)),
        )


def replay(graph: Graph, device: DeviceSpec, workspace_bytes: np.ndarray | None = None) -> MemoryReplay:
    """Replay `graph` on `device`. `workspace_bytes` is what each op holds only while it runs.

    What a step leaves behind (its outputs and gradients) is dropped before the next one begins.
    """
    allocations = _allocations(graph, workspace_bytes)
    if device.kind == "cuda":
        return _replay_cached(graph, allocations, device)
    return _replay_plain(len(graph), allocations)


def least_bytes(graph: Graph, device: DeviceSpec, workspace_bytes: np.ndarray | None = None) -> int:
    """The smallest cap on the allocator under which the step runs, to half a percent.

    It lies between the two peaks, because an allocator that is short gives idle segments back and retries.
    """
    roomy = replay(graph, device, workspace_bytes)
    failing, working = roomy.peak_bytes, roomy.reserved_bytes
    while working - failing > max(working // 200, BLOCK_BYTES):
        cap = (failing + working) // 2
        if _runs_within(_schedule(graph, _allocations(graph, workspace_bytes), device), cap):
            working = cap
        else:
            failing = cap
    return working


def context_bytes(device: DeviceSpec) -> int:
    """What a process that trains holds on the device outside the allocator. Inference holds a little less."""
    if device.kind != "cuda":
        return 0
    # The driver sets memory aside for every thread that can be resident. The rest is as measured on an H100,
    # and more than half of it is cuBLAS's handles for the forward and the backward thread.
    return resident_threads(device) * 2048 + 232 * MIB


def live_bytes(op_count: int, allocations: Iterable[Allocation]) -> list[int]:
    """What is held before the first op, while each op runs, and after the last, by lifetimes alone."""
    changes = [0] * (op_count + 2)
    for size, _, first, last, _, _, _ in allocations:
        changes[0 if first is None else first + 1] += size
        changes[-1 if last is None else last + 2] -= size
    return list(accumulate(changes))


def _allocations(graph: Graph, workspace_bytes: np.ndarray | None) -> list[Allocation]:
    allocations: list[Allocation] = list(graph.storages)
    if workspace_bytes is not None:
        users = np.flatnonzero(workspace_bytes >= 1)
        allocations += [
            (int(size), WORKSPACE, node, node, "", False, None)
            for node, size in zip(users.tolist(), workspace_bytes[users].tolist(), strict=True)
        ]
    return allocations


def _replay_plain(op_count: int, allocations: list[Allocation]) -> MemoryReplay:
    peak = max(live_bytes(op_count, allocations))
    return MemoryReplay(peak, peak, op_count, allocations, [allocation[0] for allocation in allocations])


def _replay_cached(graph: Graph, allocations: list[Allocation], device: DeviceSpec) -> MemoryReplay:
    """Run the first step, which fills the cache, and then the step that counts."""
    sizes, pools, set_up, step, frees = _schedule(graph, allocations, device)
    numbers = frees - 1
    starts, granted = sizes.copy(), sizes.copy()
    for event in sorted(set_up + step):
        number = event & numbers
        if event & frees:
            pools[number].release(starts[number], granted[number])
        else:
            starts[number], granted[number] = pools[number].allocate(sizes[number])

    # A small block is always cut to size, so only the large ones depend on what the first step cached.
    held = peak = sum(granted[event & numbers] for event in set_up)
    for event in step:
        number = event & numbers
        large = sizes[number] > SMALL_BYTES
        if event & frees:
            if large:
                pools[number].release(starts[number], granted[number])
            held -= granted[number]
        else:
            if large:
                starts[number], granted[number] = pools[number].allocate(sizes[number])
            held += granted[number]
            if held > peak:
                peak = held
    reserved = sum(pool.reserved_bytes for pool in set(pools.values()))
    return MemoryReplay(peak, reserved, len(graph), allocations, granted)


class _Schedule(NamedTuple):
    """The allocator's calls. Each is one integer, so that they sort fast: a moment, `frees`, and a number."""

    sizes: list[int]
    """The rounded request of each allocation, by its number."""
    pools: dict[int, BlockPool]
    set_up: list[int]
    """Made once, before or during the first step, and kept for good."""
    step: list[int]
    frees: int
    """The bit that marks a release."""


def _schedule(graph: Graph, allocations: list[Allocation], device: DeviceSpec) -> _Schedule:
    """It appends cuBLAS's workspaces to `allocations`."""
    nodes = graph.nodes
    first_update = _first_update(graph)
    first_matmul: dict[int, int] = {}
    for node, size in cublas_workspaces(graph, device):
        first_matmul[len(allocations)] = node
        allocations.append((size, WORKSPACE, None, None, "", False, None))

    frees = 1 << len(allocations).bit_length()
    moment = 2 * frees  # Moment 0 is before the step, and node i runs at moment i + 1.
    sizes, pools, set_up, step = [0] * len(allocations), {}, [], []
    streams: defaultdict[int, tuple[BlockPool, BlockPool]] = defaultdict(
        lambda: (BlockPool(small=False), BlockPool(small=True))
    )
    for number, (size, kind, first, last, _, host, _) in enumerate(allocations):
        if host or not size:
            continue
        sizes[number] = (size + BLOCK_BYTES - 1) & -BLOCK_BYTES
        pools[number] = streams[0 if first is None else nodes[first].stream][size <= SMALL_BYTES]
        if first is None and last is None:
            made = first_update if kind == "optimizer_state" else first_matmul.get(number, -1)
            set_up.append((made + 1) * moment + number)
        else:
            step.append((0 if first is None else first + 1) * moment + number)
            step.append((len(nodes) + 1 if last is None else last + 1) * moment + frees + number)
    return _Schedule(sizes, pools, set_up, sorted(step), frees)


def _runs_within(schedule: _Schedule, cap_bytes: int) -> bool:
    """Whether the first step and the next find room."""
    sizes, pools, set_up, step, frees = schedule
    every = set(pools.values())
    blocks: dict[int, tuple[int, int]] = {}

    def is_short(size: int) -> bool:
        return sum(pool.reserved_bytes for pool in every) + segment_bytes(size) > cap_bytes

    for event in (*sorted(set_up + step), *step):
        number = event & (frees - 1)
        pool, size = pools[number], sizes[number]
        if event & frees:
            pool.release(*blocks[number])
            continue
        if not pool.has_room(size) and is_short(size):
            for other in every:
                other.empty_cache()
            if is_short(size):
                return False
        blocks[number] = pool.allocate(size)
    return True


def _first_update(graph: Graph) -> int:
    """The node at which the optimizer's first step makes its state, or -1 for before the step."""
    if not graph.step.train:
        return -1
    return next((index for index, node in enumerate(graph.nodes) if node.phase == "optimizer"), -1)
