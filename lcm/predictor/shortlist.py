"""Which ops are worth measuring first: those that add most to the interval for each second that they take."""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from lcm.devices import DeviceSpec
from lcm.graph import Graph, Op, kinds
from lcm.model.forecast import Forecast

# What measuring takes: a fixed part, a number of runs, and filling the inputs with random values. The CPU's
# figures for ops are fitted to the records in data/measurements.
_OP_S, _OP_RUNS = 0.02, 6
_STEP_S, _STEP_RUNS = 0.6, 6
_FILLED_BYTES_A_S = {"cpu": 5e9, "cuda": 5e10}
_COMPILE_OP_S, _COMPILE_STEP_S = 3.0, 20.0


class ShortlistedOp(NamedTuple):
    op: Op
    nodes: list[int]
    doubt_ms: float
    """What its calls add to the half-width of the step's interval."""
    expected_s: float


def shortlist(forecast: Forecast, device: DeviceSpec, tried: Container[str] = ()) -> list[ShortlistedOp]:
    """Each distinct op that does work. Those that no data backs come first: their cost could be anything."""
    calls = defaultdict(list)
    nodes = forecast.graph.nodes
    for index in np.flatnonzero(forecast.alone_ms > 0).tolist():
        if nodes[index].op.signature not in tried:
            calls[nodes[index].op].append(index)
    doubts_ms = forecast.device_ms * forecast.step_spread
    candidates = [
        ShortlistedOp(
            op, ids, float(doubts_ms[ids].sum()), _op_seconds(op, forecast.alone_ms[ids[0]], device)
        )
        for op, ids in calls.items()
    ]
    return sorted(
        candidates, key=lambda one: (not forecast.unbacked[one.nodes[0]], -one.doubt_ms / one.expected_s)
    )


def whole_seconds(graph: Graph, time_ms: float, device: DeviceSpec) -> float:
    """What measuring the whole step is expected to take."""
    held_bytes = sum(storage.size_bytes for storage in graph.storages if storage.allocated_at is None)
    fixed_s = _COMPILE_STEP_S if graph.step.compile else _STEP_S
    return fixed_s + _STEP_RUNS * time_ms / 1e3 + held_bytes / _FILLED_BYTES_A_S[device.kind]


def _op_seconds(op: Op, alone_ms: float, device: DeviceSpec) -> float:
    input_bytes = sum(spec.span_bytes for spec in op.inputs)
    fixed_s = _COMPILE_OP_S if op.name == kinds.FUSED else _OP_S
    return fixed_s + _OP_RUNS * float(alone_ms) / 1e3 + input_bytes / _FILLED_BYTES_A_S[device.kind]
