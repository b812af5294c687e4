"""The memory of each stage of a plan, from the lifetimes of the storages in one device's step."""

from typing import NamedTuple

import numpy as np

from lcm.cost import Estimate
from lcm.planning.parallel.layers import FORWARD, OPTIMIZER, Layers
from lcm.planning.parallel.plan import Plan

_FIXED_BYTES = 128 * 2**20
"""Up to this much of what the allocator adds does not shrink with the tensors: cuBLAS's workspaces, and
segments that are partly used."""


class _Lifetimes(NamedTuple):
    size: np.ndarray
    first: np.ndarray
    last: np.ndarray
    layer: np.ndarray

    def held(self, layers: range, node_count: int) -> np.ndarray:
        """The bytes of these layers that are allocated while each node runs."""
        own = (self.layer >= layers.start) & (self.layer < layers.stop)
        taken = np.bincount(self.first[own], self.size[own], node_count + 1)
        return np.cumsum(taken - np.bincount(self.last[own] + 1, self.size[own], node_count + 1))[:-1]


class PlanMemory:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        graph, count = layers.graph, len(layers.graph)
        owners = {gradient.storage: gradient.layer for gradient in layers.gradients}
        used = set().union(*layers.parameters)
        rows: dict[str, list[tuple[int, ...]]] = {"activation": [], "gradient": [], "update": []}
        self._state_bytes = self._other_bytes = 0
        for number, (size_bytes, kind, first, last, _, host, _) in enumerate(graph.storages):
            lifetime = (size_bytes, first or 0, count - 1 if last is None else last)
            if host or number in used:
                continue
            if number in owners:
                rows["gradient"].append((*lifetime, owners[number]))
            elif kind == "optimizer_state":
                self._state_bytes += size_bytes
            elif first is None:
                self._other_bytes += size_bytes
            elif layers.passes[first] == OPTIMIZER:
                rows["update"].append((*lifetime, 0))
            else:
                rows["activation"].append((*lifetime, layers.layer[first]))
        self._activations, self._gradients, updates = (
            _Lifetimes(*np.array(part, dtype=np.int64).reshape(-1, 4).T) for part in rows.values()
        )
        self._update_bytes = updates.held(range(1), count) + layers.workspace_bytes
        self._single_bytes = self._tensor_bytes(range(len(layers.names)), 1, Plan())

    def estimates(self, own: range, stages_after: int, plan: Plan) -> tuple[Estimate, Estimate]:
        """The allocated and the reserved peak of a device that holds these layers."""
        tensor_bytes = self._tensor_bytes(own, min(plan.microbatches, stages_after + 1), plan)
        cost = self._layers.cost
        assert cost.peak_memory_bytes is not None
        reserved = cost.reserved_memory_bytes or cost.peak_memory_bytes
        return self._scaled(cost.peak_memory_bytes, tensor_bytes), self._scaled(reserved, tensor_bytes)

    def _scaled(self, single: Estimate, tensor_bytes: float) -> Estimate:
        """Scale a peak of one device's step to `tensor_bytes`, keeping the allocator's overhead alike."""
        fixed = min(max(single.low - self._single_bytes, 0), _FIXED_BYTES)
        ratio = tensor_bytes / (self._single_bytes or 1)
        value, low, high = (
            float(fixed + (x - fixed) * ratio) for x in (single.value, single.low, single.high)
        )
        return Estimate(value, low, high, single.source)

    def _tensor_bytes(self, own: range, in_flight: int, plan: Plan) -> float:
        layers, count = self._layers, len(self._layers.graph)
        shards = plan.data if plan.fsdp else 1
        used = layers.parameters_of(own)
        parameter_bytes = layers.size_bytes(used, "parameter")
        # A tied weight's gradient is finished by the first layer to use it, but each stage has its own.
        tied_bytes = layers.size_bytes(used & layers.parameters_of(range(own.start)), "parameter")
        mine = [gradient for gradient in layers.gradients if gradient.layer in own]
        all_gradient_bytes = sum(gradient.size_bytes for gradient in layers.gradients)
        gradient_bytes = min(sum(gradient.size_bytes for gradient in mine) + tied_bytes, all_gradient_bytes)
        share = gradient_bytes / max(all_gradient_bytes, 1) / shards
        resident = parameter_bytes / shards + share * self._state_bytes
        resident += layers.size_bytes(used, "buffer") + self._other_bytes

        activations = self._activations.held(own, count)
        received = layers.boundary_bytes[own.start - 1] if own.start else 0
        saved = activations[np.flatnonzero(layers.passes == FORWARD)[-1]]
        running = activations + layers.workspace_bytes + (in_flight - 1) * saved + in_flight * received
        if plan.microbatches == 1:
            running += self._gradients.held(own, count) / shards
        else:
            running += gradient_bytes / shards + max((gradient.size_bytes for gradient in mine), default=0)
        if shards > 1:
            running += self._gathered_bytes(own)
        elif plan.data > 1:
            resident += gradient_bytes  # DDP's buckets

        updating = layers.passes == OPTIMIZER
        ours = ~updating & layers.nodes_of(own)
        update = activations + share * self._update_bytes + gradient_bytes / shards
        return resident + max(running[ours].max(initial=0), update[updating].max(initial=0))

    def _gathered_bytes(self, own: range) -> np.ndarray:
        """FSDP holds all of the running layer and of the next, and two copies of the gradients it packs."""
        layers = self._layers
        whole, gradients = np.zeros(len(layers.names) + 1), np.zeros(len(layers.names))
        whole[own] = [layers.size_bytes(layers.parameters[layer], "parameter") for layer in own]
        for gradient in layers.gradients:
            gradients[gradient.layer] += gradient.size_bytes
        layer = layers.layer
        forward = 2 * whole[layer] + whole[layer + 1]
        return np.where(
            layers.passes == FORWARD, forward, whole[layer] + whole[layer - 1] + 2 * gradients[layer]
        )
