"""Which devices run each node of a graph."""

from collections.abc import Callable, Iterable, Mapping

from lcm.errors import LcmError
from lcm.graph import Graph, Node
from lcm.graph.collective import collective_kind

Devices = int | Iterable[int]
Placement = Mapping[int | str, Devices] | Callable[[Node], Devices | None]


def as_devices(devices: Devices) -> tuple[int, ...]:
    numbers = tuple(devices) if isinstance(devices, Iterable) else (devices,)
    if not numbers or not all(type(n) is int and n >= 0 for n in numbers) or len(set(numbers)) < len(numbers):
        raise LcmError(f"Devices are numbered from 0, each named once, not {devices!r:.60}.")
    return numbers


def node_devices(graph: Graph, placement: Placement | None) -> list[tuple[int, ...]]:
    """The devices of each node. One that neither `placement` nor the graph devices follows the one before."""
    if isinstance(placement, Mapping):
        known = {key for index, node in enumerate(graph.nodes) for key in _keys(index, node)}
        if strays := [key for key in placement if key not in known]:
            raise LcmError(f"The placement names {strays[0]!r}, which is no node or module of the graph.")
    elif placement is not None and not callable(placement):
        raise LcmError(f"placement must be a mapping or a function, not a {type(placement).__name__}.")
    devices, current = [], as_devices(0)
    for index, node in enumerate(graph.nodes):
        if collective_kind(node.op):
            devices.append(as_devices(node.op.arg("group")))
            continue
        if isinstance(placement, Mapping):
            chosen = next((placement[key] for key in _keys(index, node) if key in placement), None)
        else:
            chosen = placement(node) if placement else None
        current = (node.devices or current) if chosen is None else as_devices(chosen)
        devices.append(current)
    return devices


def _keys(index: int, node: Node) -> list[int | str]:
    """The node's id, its module and the modules around that, innermost first."""
    parts = node.module.split(".")
    return [index, *(".".join(parts[:length]) for length in range(len(parts), -1, -1))]
