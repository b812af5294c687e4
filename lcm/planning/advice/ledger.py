"""A rough account of a step's memory. It only picks what is worth tracing: no figure of it is shown."""

import re
from dataclasses import dataclass, replace

import numpy as np

from lcm.graph import Graph
from lcm.graph.tables import PHASES, STORAGE_KINDS

_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")
_SAVED_SHARE = 0.8
"""Of what a recomputed block holds at most. The rest is the temporaries of its backward pass."""


@dataclass(frozen=True)
class Ledger:
    """All in bytes. The last three are for one sample."""

    weights: float
    casts: float
    """Autocast's copies of the weights."""
    gradients: float
    states: float
    update: float
    """The optimizer's temporaries."""
    activations: float
    checkpointed: float
    """The same with checkpointing."""
    block: float
    """What one block holds in the backward pass."""

    def scaled(self, **factors: float) -> "Ledger":
        """A factor for `activations` is for all that depends on the batch."""
        if (factor := factors.get("activations")) is not None:
            factors |= {"checkpointed": factor, "block": factor}
        return replace(self, **{name: getattr(self, name) * factor for name, factor in factors.items()})

    def peak_bytes(self, samples: int, checkpointing: bool, accumulates: bool, shards: int = 1) -> float:
        gradients = self.gradients / shards
        passes = self.casts + samples * (self.checkpointed if checkpointing else self.activations)
        late = gradients + max(self.update / shards, samples * self.block)
        return (self.weights + self.states) / shards + max(passes + gradients * accumulates, late)


def ledger_of(graph: Graph, samples: int, checkpointing: bool) -> Ledger:
    """`graph` has so many samples, with or without checkpointing. The other setting is estimated."""
    storages, nodes = graph.storages, graph.nodes
    sizes, made_at = storages.size_bytes * ~storages.host, storages.allocated_at
    ends = np.where(storages.freed_after < 0, len(graph), storages.freed_after) + 1

    def of_kind(*kinds: str) -> np.ndarray:
        return np.isin(storages.kind, [code for kind, code in STORAGE_KINDS.items() if kind in kinds])

    def peak(chosen: np.ndarray) -> float:
        taken = np.bincount(np.maximum(made_at[chosen], 0), sizes[chosen], len(graph) + 2)
        return float((taken - np.bincount(ends[chosen], sizes[chosen], len(graph) + 2)).cumsum().max())

    made = of_kind("activation") & (made_at >= 0)
    phase = np.append(nodes.phase, -1)[made_at]
    of_update, of_backward = (made & (phase == PHASES[name]) for name in ("optimizer", "backward"))
    casts = made & _from_weights(graph, of_kind("parameter"))
    batched = (made & ~of_update & ~casts) | of_kind("input", "kv_cache")
    held = peak(batched)

    numbers: dict[str, int] = {}
    found = {module: _BLOCK.match(module) for module in {node.module for node in nodes}}
    blocks = [numbers.setdefault(path[0], len(numbers)) if (path := found[n.module]) else -1 for n in nodes]
    owner = np.array([*blocks, -1])[made_at]
    if checkpointing:
        each = [_SAVED_SHARE * peak(batched & of_backward & (owner == block)) for block in numbers.values()]
        whole, kept = held + sum(each) - max(each, default=0), held
    else:
        passed_on = np.zeros(len(storages), bool)
        for node, block in zip(nodes, blocks, strict=True):
            if node.phase == "forward":
                passed_on[[storage for storage in node.inputs if owner[storage] != block]] = True
        passed_on &= batched & (owner >= 0)
        saved = batched & (owner >= 0) & ~of_backward & ~passed_on
        saved &= np.append(nodes.phase, [-1, -1])[ends - 1] == PHASES["backward"]
        each = np.bincount(owner[saved], sizes[saved]).tolist()
        rest = max(peak(batched & ~saved & ~passed_on), max(each, default=0) / _SAVED_SHARE)
        whole, kept = held, min(held, float(sizes @ passed_on) + rest)
    return Ledger(
        weights=float(sizes @ of_kind("parameter", "buffer")),
        casts=peak(casts),
        gradients=float(sizes @ of_kind("gradient")),
        states=float(sizes @ of_kind("optimizer_state")),
        update=peak(of_update),
        activations=whole / samples,
        checkpointed=kept / samples,
        block=max(each, default=0) / samples,
    )


def _from_weights(graph: Graph, weights: np.ndarray) -> np.ndarray:
    """The storages that are made of weights alone, so that the batch does not change them."""
    found = set(weights.nonzero()[0].tolist())
    for node in graph.nodes:
        if node.inputs and node.phase != "optimizer" and found.issuperset(node.inputs):
            found.update(node.outputs)
    return np.isin(np.arange(len(weights)), list(found))
