"""What FSDP gathers and scatters at once: `fully_shard` on each numbered block, then on the whole model."""

from itertools import groupby
from typing import NamedTuple

from lcm.graph.op import ITEM_BYTES
from lcm.planning.parallel.layers import Layers
from lcm.planning.parallel.plan import Plan


class Unit(NamedTuple):
    """The layers that share their collectives. The sizes are those of the whole, unsharded tensors."""

    layers: tuple[int, ...]
    gathered_bytes: int
    gradient_bytes: int
    reduced_bytes: int
    """Those of its gradients in `reduce_dtype`."""


def units_of(layers: Layers, own: range, plan: Plan) -> tuple[Unit, list[Unit]]:
    """The root and the blocks. The root has the layers outside any block, and stays gathered for both passes.

    In a model without blocks, each layer counts as one. So it does in a pipeline.
    """
    blocks = [layer for layer in own if layers.is_block(layer)] if plan.pipeline == 1 else []
    blocks = blocks or list(own)
    by_layer = groupby(sorted(layers.gradients, key=lambda g: g.layer), lambda g: g.layer)
    gradients = {layer: list(group) for layer, group in by_layer}

    def unit(*members: int) -> Unit:
        parameters = set().union(*(layers.parameters[layer] for layer in members))
        own = [gradient for layer in members for gradient in gradients.get(layer, ())]
        reduced = (
            g.size_bytes * ITEM_BYTES[plan.reduce_dtype or g.dtype] // ITEM_BYTES[g.dtype] for g in own
        )
        return Unit(
            members, layers.size_bytes(parameters, "parameter"), sum(g.size_bytes for g in own), sum(reduced)
        )

    return unit(*sorted(set(own) - set(blocks))), [unit(layer) for layer in blocks]
