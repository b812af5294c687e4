"""The attention kernels of a traced graph, chosen again for another GPU.

Flash and cuDNN attention take and return the same tensors, so one can replace the other. Any other change
would alter the ops around them too, and needs a new trace.
"""

from dataclasses import replace
from typing import Any

import torch

from lcm.devices import DeviceSpec
from lcm.errors import LcmError
from lcm.graph import Graph, Input, Node, Op, Storage, TensorSpec
from lcm.tracing import shapes
from lcm.tracing.calls import Placement, describe
from lcm.tracing.cuda.attention import CUDNN, EFFICIENT, FLASH, Capability, Problem, choose, default_order
from lcm.tracing.schema import read_schema

_NAMES = {
    kernel: f"_scaled_dot_product_{name}_attention"
    for kernel, name in {FLASH: "flash", CUDNN: "cudnn", EFFICIENT: "efficient"}.items()
}
_KERNELS = {f"aten.{name}": kernel for kernel, name in _NAMES.items()}
_SIDE_RESULTS = ("logsumexp", "philox_seed", "philox_offset", "debug_mask")


def with_attention_for(graph: Graph, device: DeviceSpec) -> Graph:
    before, after = graph.target.compute_capability or (8, 0), device.compute_capability or (8, 0)
    refusal = LcmError(
        f"The graph was traced for {graph.target.device}, and {device} has other attention kernels. "
        f'Trace again with device="{device.local or device.short_name}".'
    )
    nodes, storages = list(graph.nodes), list(graph.storages)
    backward = {
        n.inputs[4]: i
        for i, n in enumerate(nodes)
        if n.name.removesuffix("_backward") in _KERNELS and n.name not in _KERNELS
    }
    for index, node in enumerate(graph.nodes):
        if node.name == "aten._safe_softmax" and _generation(before) != _generation(after):
            raise refusal
        if (kernel := _KERNELS.get(node.name)) is None:
            continue
        problem = _problem(node.op, needs_gradient=node.outputs[0] in backward)
        problem = problem._replace(torch_version=graph.target.torch_version)
        chosen = choose(problem, after, default_order(after))
        made_at = storages[node.inputs[0]].allocated_at
        padded = made_at is not None and nodes[made_at].name == "aten.constant_pad_nd"
        if padded or kernel != choose(problem, before, default_order(before)):  # The program had no choice.
            chosen = choose(problem, after, (kernel,))
        if chosen == kernel:
            continue
        if chosen is None or {chosen, kernel} != {FLASH, CUDNN}:
            raise refusal
        nodes[index], side_results = _forward(node, index, chosen, problem, storages)
        if problem.needs_gradient:
            later = backward[node.outputs[0]]
            nodes[later] = _backward(nodes[later], nodes[index].op, chosen, side_results)
    return replace(graph, nodes=tuple(nodes), storages=tuple(storages))


def _generation(capability: Capability) -> tuple[Any, ...]:
    return capability >= (7, 0), capability >= (8, 0), default_order(capability)


def _problem(op: Op, needs_gradient: bool) -> Problem:
    query, key, value = op.inputs[:3]
    return Problem(
        query, key, value, op.tensor("attn_bias"), op.arg("dropout_p"), op.arg("is_causal"), needs_gradient
    )


def _op(name: str, old: Op, changes: dict[str, Any]) -> Op:
    schema = read_schema(getattr(torch.ops.aten, name).default)
    given = {key: old.inputs[value.index] if isinstance(value, Input) else value for key, value in old.args}
    arguments = {key: (given | changes).get(key, default) for key, default in schema.defaults.items()}
    return describe(schema, arguments, shapes.infer(schema, arguments, True), Placement(True, True)).op


def _forward(
    node: Node, index: int, kernel: int, problem: Problem, storages: list[Storage]
) -> tuple[Node, dict[str, tuple[int, TensorSpec]]]:
    """The small results take over the storages of the old ones, and so their lifetimes."""
    usual, scale = problem.query.shape[3] ** -0.5, node.op.arg("scale")
    scale = (usual if kernel == FLASH else None) if scale in (None, usual) else scale
    op = _op(_NAMES[kernel], node.op, {"compute_log_sumexp": problem.needs_gradient, "scale": scale})
    spare = list(node.outputs[1:])
    for storage in spare:
        storages[storage] = storages[storage]._replace(size_bytes=0)
    while len(spare) < len(op.outputs) - 1:
        spare.append(len(storages))
        storages.append(Storage(0, allocated_at=index, freed_after=index))
    pairs = list(zip(spare, op.outputs[1:], strict=False))
    for storage, spec in pairs:
        storages[storage] = storages[storage]._replace(size_bytes=spec.span_bytes)
    outputs = (node.outputs[0], *(storage for storage, _ in pairs))
    return node._replace(op=op, outputs=outputs), dict(zip(_SIDE_RESULTS, pairs, strict=False))


def _backward(node: Node, forward: Op, kernel: int, side_results: dict[str, tuple[int, TensorSpec]]) -> Node:
    changes = {name: spec for name, (_, spec) in side_results.items()} | {"scale": forward.arg("scale")}
    op = _op(f"{_NAMES[kernel]}_backward", node.op, changes)
    return node._replace(
        op=op, inputs=(*node.inputs[:5], *(side_results[name][0] for name in _SIDE_RESULTS[:3]))
    )
