"""The op DAG as plain data. Nothing here imports torch."""

from lcm.graph.graph import Graph
from lcm.graph.op import Input, Op, Symbol, TensorSpec
from lcm.graph.step import Step, Target
from lcm.graph.tables import Node, Phase, Storage, StorageKind

__all__ = [
    "Graph",
    "Input",
    "Node",
    "Op",
    "Phase",
    "Step",
    "Storage",
    "StorageKind",
    "Symbol",
    "Target",
    "TensorSpec",
]
