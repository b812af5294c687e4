"""From a PyTorch program to a Graph, as the target device would dispatch it."""

from lcm.tracing.tracer import STEP_OPTIONS, as_graph, capture

__all__ = ["STEP_OPTIONS", "as_graph", "capture"]
