"""Gradient accumulation: the graph has the last microbatch, whose ops stand for those of all the others."""

from dataclasses import replace

import numpy as np

from lcm.graph import Graph
from lcm.graph.tables import PHASES
from lcm.model.forecast import Forecast

_SUMMED = ("device_ms", "idle_ms", "host_ms", "floor_ms", "flops", "moved_bytes")


def repeated(forecast: Forecast) -> Forecast:
    """Each op's time and work become those of all its calls in one step of the optimizer."""
    if forecast.graph.microbatches == 1:
        return forecast
    calls = _calls(forecast.graph)
    return replace(forecast, **{name: getattr(forecast, name) * calls for name in _SUMMED})


def _calls(graph: Graph) -> np.ndarray:
    calls = np.where(graph.nodes.phase == PHASES["optimizer"], 1, graph.microbatches)
    for index, node in enumerate(graph.nodes):
        if node.name == "aten.add_" and node.phase == "backward":
            kept = graph.storages[node.inputs[0]]
            # The first microbatch has nothing to add its gradients to.
            calls[index] -= kept.kind == "gradient" and kept.allocated_at is None
    return calls
