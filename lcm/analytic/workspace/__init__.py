"""The scratch memory that libraries and kernels take from the allocator, beside an op's results.

These are rules, worked out from what each kernel has to copy. The model corrects those of libraries whose
choice of kernel is closed.
"""

import numpy as np

from lcm.analytic.work import work_of
from lcm.analytic.workspace import cpu, cuda
from lcm.analytic.workspace.copies import packing_bytes
from lcm.devices import DeviceSpec
from lcm.graph import Graph, Op, Step


def workspace_prior(op: Op, device: DeviceSpec, step: Step) -> int:
    """The bytes that `op` is expected to hold while it runs, and to free before it returns."""
    work = work_of(op)
    scratch = (
        cuda.scratch_bytes(op, work, device, step)
        if device.kind == "cuda"
        else cpu.scratch_bytes(op, work, device)
    )
    return packing_bytes(op, work, device.kind == "cuda") + scratch


def workspace_priors(graph: Graph, device: DeviceSpec, step: Step | None = None) -> np.ndarray:
    """`workspace_prior` for each node, as `replay` takes it."""
    priors = [workspace_prior(op, device, step or graph.step) for op in graph.nodes.ops]
    return np.array(priors, dtype=np.int64)[graph.nodes.op]
