"""The memory of each stage of a plan, from the lifetimes of the storages in one device's step."""

from typing import NamedTuple

import numpy as np

from lcm.cost import Estimate
from lcm.planning.parallel.layers import BACKWARD, FORWARD, OPTIMIZER, Layers
from lcm.planning.parallel.plan import Plan
from lcm.planning.parallel.sharding import units_of

_FIXED_BYTES = 128 * 2**20
"""Up to this much of what the allocator adds does not shrink with the tensors: cuBLAS's workspaces, and
segments that are partly used."""
_FRAGMENTATION = 0.1
"""A rule of thumb: gathered layers and microbatches may leave gaps of this share of what comes and goes."""


class Holdings(NamedTuple):
    """The tensors of one device."""

    peak_bytes: float
    inexact_bytes: float
    """The most that its activations, workspaces and gathered layers hold. The rest has an exact size."""
    fragments: bool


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
    def __init__(self, layers: Layers, doubt: float = 0.0) -> None:
        """The intervals widen by `doubt` times what has no exact size."""
        self._layers, self._doubt = layers, doubt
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
        self._single = self.holdings(range(len(layers.names)), 0, Plan())

    def peak(self, held: Holdings) -> Estimate:
        return self._scaled(self._layers.cost.peak_memory_bytes, held, gaps=False)

    def reserved(self, held: Holdings) -> Estimate:
        return self._scaled(self._layers.cost.reserved_memory_bytes, held, gaps=True)

    def least(self, held: Holdings) -> Estimate:
        """What the allocator needs once it gives its cache back."""
        return self._scaled(self._layers.cost.least_memory_bytes, held, gaps=True)

    def _scaled(self, single: Estimate | None, held: Holdings, gaps: bool) -> Estimate:
        """Carry a peak of one device's step over. The allocator's overhead scales with all the tensors, and
        the interval only with those whose size is not exact."""
        single = single or self._layers.cost.peak_memory_bytes
        assert single is not None
        fixed = min(max(single.value - self._single.peak_bytes, 0), _FIXED_BYTES)
        value = float(fixed + (single.value - fixed) * held.peak_bytes / (self._single.peak_bytes or 1))
        ratio = held.inexact_bytes / (self._single.inexact_bytes or 1)
        margin = self._doubt * held.inexact_bytes
        low = max(value - (single.value - single.low) * ratio - margin, held.peak_bytes - held.inexact_bytes)
        high = value + (single.high - single.value) * ratio + margin
        high += _FRAGMENTATION * held.inexact_bytes * (gaps and held.fragments)
        return Estimate(value, float(min(low, value)), float(high), single.source)

    def holdings(self, own: range, stages_after: int, plan: Plan) -> Holdings:
        """Those of a device that has these layers."""
        layers, count = self._layers, len(self._layers.graph)
        in_flight = min(plan.microbatches, stages_after + 1)
        shards = plan.data if plan.fsdp else 1
        used = layers.parameters_of(own)
        parameter_bytes = layers.size_bytes(used, "parameter")
        # A tied weight's gradient is finished by the first layer to use it, but each stage has its own.
        tied_bytes = layers.size_bytes(used & layers.parameters_of(range(own.start)), "parameter")
        mine = [gradient for gradient in layers.gradients if gradient.layer in own]
        all_gradient_bytes = sum(gradient.size_bytes for gradient in layers.gradients)
        gradient_bytes = min(sum(gradient.size_bytes for gradient in mine) + tied_bytes, all_gradient_bytes)
        share = gradient_bytes / max(all_gradient_bytes, 1) / shards
        # The step that the others are scaled from holds its weights and gradients as the graph has them.
        stored_bytes, kept_bytes = float(parameter_bytes), float(gradient_bytes)
        if plan.gathers:
            stored_bytes = layers.stored_parameter_bytes(used)
            kept_bytes *= layers.stored_gradient_bytes(layers.gradients) / max(all_gradient_bytes, 1)
        resident = stored_bytes / shards + share * self._state_bytes
        resident += layers.size_bytes(used, "buffer") + self._other_bytes

        activations = self._activations.held(own, count)
        # torch's PipelineStage keeps a buffer for each microbatch's input, and one for its output's gradient.
        received = layers.boundary_bytes[own.start - 1] if own.start else 0
        resident += plan.microbatches * (received + layers.boundary_bytes[own.stop - 1])
        saved = activations[np.flatnonzero(layers.passes == FORWARD)[-1]]
        passing = activations + layers.workspace_bytes + (in_flight - 1) * saved
        if plan.gathers:
            passing += self._gathered_bytes(own, plan)
        elif plan.data > 1:
            resident += gradient_bytes  # DDP's buckets
        largest_gradient = max((gradient.size_bytes for gradient in mine), default=0)
        if plan.gathers and plan.pipeline > 1:
            # torch's PipelineStage turns off resharding and reducing until the last backward pass is over,
            # so the stage's weights and gradients are there whole, beside their shards.
            added_bytes = sum(unit.reduced_bytes for unit in units_of(layers, own, plan)[1]) + tied_bytes
            running = passing + parameter_bytes + added_bytes + largest_gradient
        elif plan.microbatches == 1:
            running = (
                passing + self._gradients.held(own, count) * kept_bytes / max(gradient_bytes, 1) / shards
            )
        else:
            running = passing + kept_bytes / shards + (0 if plan.gathers else largest_gradient)

        updating = layers.passes == OPTIMIZER
        ours = ~updating & layers.nodes_of(own)
        update = activations + share * self._update_bytes
        return Holdings(
            resident
            + max(running[ours].max(initial=0), (update + kept_bytes / shards)[updating].max(initial=0)),
            max(passing[ours].max(initial=0), update[updating].max(initial=0)),
            fragments=plan.gathers or plan.microbatches > 1,
        )

    def _gathered_bytes(self, own: range, plan: Plan) -> np.ndarray:
        """FSDP holds the root, the running block and the next one whole, and the gradients that it packs."""
        layers = self._layers
        root, blocks = units_of(layers, own, plan)
        whole, packed = np.zeros((2, len(layers.names) + 1))
        for block in blocks:
            whole[block.layers[0]] = block.gathered_bytes
            packed[block.layers[0]] = block.gradient_bytes + block.reduced_bytes
        forward, backward = 2 * whole + np.roll(whole, -1), whole + np.roll(whole, 1) + packed
        if not plan.reshard_after_forward and plan.pipeline == 1:
            forward, backward = forward + whole.cumsum() - whole, whole.cumsum() + packed
        held = np.where(layers.passes == FORWARD, forward[layers.layer], backward[layers.layer])
        for layer in root.layers:  # The root's gradients stay whole until the pass is over.
            held += self._gradients.held(range(layer, layer + 1), len(held))
        held[np.flatnonzero(layers.passes == BACKWARD)[-1]] += root.reduced_bytes
        return held + root.gathered_bytes
