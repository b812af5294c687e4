"""The GNN. It never gives a time directly: it scales the terms of a physical formula, within bounds.

The forward pass is written once, for any array library. Predictions run it on NumPy, whose calls cost a
fraction of torch's, and training runs it on torch. Every weight and result has the ensemble's members as
its first dimension, so they run as one. Where a site has a few values of one kind, such as its six terms,
those come even before the members, since sums over a short last dimension are slow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from lcm.model.arrays import NUMPY, Array, ArrayLibrary
from lcm.model.inputs import EDGE_FEATURES, WHOLE_FEATURES, Inputs
from lcm.model.priors import Terms
from lcm.model.setting import EXPERTS, Tokens

FAMILIES = ("tuned", "gemm", "older", "generic", "special", "direct", "looped")
"""The kinds of kernel that a library chooses between. `training.kernels` tells them by their names."""

_TERMS = len(Terms._fields)
_VARIANT = Tokens._fields.index("variant")
_GAP_MS = 0.001
_MOST_SLOWDOWN = 0.25


class _Heads(NamedTuple):
    terms: Array
    family_logits: Array
    family_shifts: Array
    workspace: Array
    spread: Array
    cache_reach: Array


_HEAD_ENDS = (0, *accumulate([_TERMS, len(FAMILIES), len(FAMILIES), 2, 1, 1]))
_HEADS = _HEAD_ENDS[-1]


@dataclass(frozen=True)
class Shape:
    features: int
    summary_features: int
    tokens: int
    members: int = 1
    width: int = 128
    depth: int = 2
    context_width: int = 24
    message_passing: bool = True

    def layers(self) -> dict[str, tuple[int, int, int]]:
        """The experts, inputs and outputs of each linear layer."""
        experts, width, context = len(EXPERTS), self.width, self.context_width
        return {
            "entry": (experts, self.features, width),
            **{f"hidden.{depth}": (experts, width, width) for depth in range(self.depth)},
            "heads": (experts, width, _HEADS),
            "context": (1, context, _TERMS + 1),
            "slowdown": (1, WHOLE_FEATURES, 1),
            "listener": (experts, width, 2 * context),
            "sender": (1, self.summary_features, context),
            "edge": (1, EDGE_FEATURES, context),
            "update": (1, context + WHOLE_FEATURES, context),
        }

    def sizes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight. `whitening` maps each expert's training ops to embeddings of unit covariance."""
        sizes = {"tokens": (self.tokens, self.width + _HEADS), "log_gap": (1,)}
        for name, (experts, inputs, outputs) in self.layers().items():
            sizes |= {f"{name}.weight": (experts, inputs, outputs), f"{name}.bias": (experts, 1, outputs)}
        sizes["whitening"] = (len(EXPERTS), self.width, self.width)
        return {name: (self.members, *size) for name, size in sizes.items()}


class Output(NamedTuple):
    """Each is (members, sites), unless it says otherwise."""

    time_ms: Array
    alone_ms: Array
    """Without its neighbours."""
    floor_ms: Array
    idle_ms: Array
    """What a step takes beyond the kernel's profiled time: the gap before it, and a clock that has sunk."""
    workspace_factor: Array
    """It multiplies what the rules give."""
    extra_workspace_bytes: Array
    log_spread: Array
    """The error that training met on ops like it. Calibration turns this into an interval."""
    family_chances: Array
    """(families, members, sites)."""
    family_shifts: Array
    """Likewise: how much longer each family would take, as the log of the time above the floor."""
    workspace_logits: Array
    """(2, members, sites), and the context's shifts likewise. Training keeps both near zero."""
    context: Array
    embeddings: dict[int, Array]
    """By expert, (members, its ops, width)."""


@dataclass(frozen=True, eq=False)
class Gnn:
    """An ensemble's weights, as NumPy arrays or, while it is trained, as tensors."""

    shape: Shape
    weights: Mapping[str, Array]
    lib: ArrayLibrary = NUMPY

    def __post_init__(self) -> None:
        if {name: tuple(each.shape) for name, each in self.weights.items()} != self.shape.sizes():
            raise ValueError("its weights do not have the sizes that it states")

    @staticmethod
    def join(members: Sequence["Gnn"]) -> "Gnn":
        weights = {
            name: np.concatenate([each.weights[name] for each in members]) for name in members[0].weights
        }
        return Gnn(replace(members[0].shape, members=len(weights["tokens"])), weights)

    def member(self, index: int) -> "Gnn":
        weights = {name: each[index : index + 1] for name, each in self.weights.items()}
        return Gnn(replace(self.shape, members=1), weights)

    def rounded(self) -> "Gnn":
        """In the half precision that a bundle keeps, so that figures are of the weights that users get."""
        return Gnn(self.shape, {name: each.astype("f2").astype("f4") for name, each in self.weights.items()})

    def __call__(self, inputs: Inputs) -> Output:
        """The number in each `bounded` is the most that this correction can be, in log space."""
        lib, xp, op, sites = self.lib, self.lib.xp, inputs.sites["op"], inputs.sites
        tokens = lib.take(self.weights["tokens"], inputs.tokens)
        vectors = (tokens * (inputs.tokens != 0)[..., None]).sum(2)  # The unknown token, 0, adds nothing.
        embeddings = self._embed(inputs, vectors[..., :-_HEADS])
        heads = self._heads(inputs, embeddings, vectors[..., -_HEADS:], tokens[:, :, _VARIANT, :1])
        ops = {name: column[op] for name, column in inputs.ops.items() if name != "features"}
        least_ms, expected_ms, input_shares, input_slack = (
            lib.channels_first(each)[:, None]
            for each in (ops["least_ms"], ops["expected_ms"], ops["input_shares"], sites["slack"])
        )

        # The library chooses a family of kernels, and the network can be unsure which.
        chances, shifts = (
            lib.softmax(heads.family_logits),
            bounded(xp, heads.family_shifts, 5) * ops["cliff_depth"],
        )
        shift = (chances * shifts).sum(0)

        def time_ms(logits: Array, cached: Array) -> tuple[Array, Array]:
            """With its floor. Each term is scaled only in so far as it lies above its least value."""
            floor = pace_ms(lib, least_ms, lib.detach(cached))
            pace = pace_ms(lib, least_ms + (expected_ms - least_ms) * xp.exp(bounded(xp, logits, 6)), cached)
            return floor + lib.at_least(pace - floor, 1e-9) * xp.exp(shift), floor

        reach = bounded(xp, heads.cache_reach[0], 1.5)
        cached = cached_share(xp, ops["slack"] + reach)
        alone_ms, floor_ms = time_ms(heads.terms, cached)
        site_ms, context = alone_ms, 0 * heads.cache_reach
        if self.shape.message_passing:
            context = self._context(inputs, embeddings)
            cached = cached + (input_shares * (cached_share(xp, input_slack + reach) - cached)).sum(0)
            # Only the clock changes the rate of a GPU's matrix units, and not by much.
            compute = context[:1] * (1 - 0.85 * ops["on_gpu"])
            site_ms, floor_ms = time_ms(heads.terms + xp.concatenate([compute, context[1:-1]]), cached)
            site_ms = floor_ms + (site_ms - floor_ms) * xp.exp(0.3 * context[-1])

        slowdown = _MOST_SLOWDOWN * sigmoid(xp, self._linear("slowdown", sites["whole"])[..., 0] - 2.5)
        gaps_ms = _GAP_MS * xp.exp(bounded(xp, self.weights["log_gap"], 1)) * ops["launches"]
        scale, extra = workspace = heads.workspace * (ops["learns_workspace"] * sites["leads"])
        return Output(
            time_ms=site_ms,
            alone_ms=alone_ms,
            floor_ms=floor_ms,
            idle_ms=gaps_ms + site_ms * slowdown * (sites["in_step"] * ops["on_gpu"]),
            workspace_factor=xp.exp(bounded(xp, scale, 4)),
            extra_workspace_bytes=ops["moved_bytes"] * dead_zone(lib, extra),
            log_spread=bounded(xp, heads.spread[0], 3) - 2.5,
            family_chances=chances,
            family_shifts=shifts - shift,
            workspace_logits=workspace,
            context=context,
            embeddings=embeddings,
        )

    def novelty(self, embeddings: dict[int, np.ndarray]) -> np.ndarray:
        """(members, ops): how far each op reaches into directions that the training ops leave empty."""
        whitened = [rows @ self.weights["whitening"][:, expert] for expert, rows in embeddings.items()]
        squares = [np.einsum("mow,mow->mo", rows, rows) for rows in whitened]
        return np.sqrt(np.concatenate(squares, 1) / self.shape.width)

    def _embed(self, inputs: Inputs, shifts: Array) -> dict[int, Array]:
        """Each expert is a residual network, whose first layer the ops' tokens shift."""
        lib, embeddings = self.lib, {}
        for expert, rows in inputs.experts.items():
            state = self._linear("entry", inputs.ops["features"][rows], expert)
            state = lib.silu(state + lib.take(shifts, inputs.ops["group"][rows]))
            for depth in range(self.shape.depth):
                state = state + lib.silu(self._linear(f"hidden.{depth}", state, expert))
            embeddings[expert] = state
        return embeddings

    def _heads(self, inputs: Inputs, embeddings: dict[int, Array], shifts: Array, variant: Array) -> _Heads:
        """For each site. The tokens shift the heads directly too."""
        lib, group = self.lib, inputs.ops["group"]
        heads = self._by_expert("heads", embeddings) + lib.take(shifts, group)
        # A kernel whose token never moved from zero is one that training never met. It stays near its prior.
        heads = lib.xp.where(lib.take(variant, group) != 0, heads, 0.5 * heads)
        by_site = lib.channels_first(lib.take(heads, inputs.sites["op"]))
        return _Heads(*(by_site[start:end] for start, end in pairwise(_HEAD_ENDS)))

    def _context(self, inputs: Inputs, embeddings: dict[int, Array]) -> Array:
        """What a site's neighbours and its step as a whole do to each of its terms, and to all of them."""
        lib, sites, width = self.lib, inputs.sites, self.shape.context_width
        listeners = self._by_expert("listener", embeddings)
        hearing, state = (lib.take(listeners[..., at : at + width], sites["op"]) for at in (0, width))
        senders = self._linear("sender", inputs.senders) + self.weights["edge.bias"][:, 0]
        gathered = lib.sum_messages(
            senders, hearing, inputs.sources, inputs.edges, self.weights["edge.weight"][:, 0]
        )
        update = self.weights["update.weight"][:, 0]
        state = state + gathered @ update[:, :width] + sites["whole"] @ update[:, width:]
        context = self._linear("context", lib.silu(state + self.weights["update.bias"][:, 0]))
        return bounded(lib.xp, lib.channels_first(context), 1.5) * sites["in_step"]

    def _by_expert(self, layer: str, embeddings: dict[int, Array]) -> Array:
        return self.lib.xp.concatenate(
            [self._linear(layer, rows, expert) for expert, rows in embeddings.items()], 1
        )

    def _linear(self, layer: str, rows: Array, expert: int = 0) -> Array:
        result = rows @ self.weights[f"{layer}.weight"][:, expert]
        result += self.weights[f"{layer}.bias"][:, expert]
        return result


def pace_ms(lib: ArrayLibrary, terms: Array, cached: Array) -> Array:
    """The busiest of the three resources sets a kernel's pace. Launches and helper kernels come on top."""
    compute, memory, cache, lanes, extra, launch = terms
    memory = memory + (cache - memory) * cached
    # A soft maximum: the cube root of the sum of the cubes. Shares of the busiest cannot overflow.
    busiest = lib.detach(lib.xp.maximum(lib.xp.maximum(compute, memory), lanes))
    a, b, c = compute / busiest, memory / busiest, lanes / busiest
    return launch + busiest * (a * a * a + b * b * b + c * c * c) ** (1 / 3) + extra * (1 - 0.5 * cached)


def cached_share(xp: Any, slack: Array) -> Array:
    """How much of a tensor is still in the cache, from the octaves by which the cache is large enough."""
    return sigmoid(xp, 2.5 * (slack - 0.3))


def sigmoid(xp: Any, logit: Array) -> Array:
    return 0.5 + 0.5 * xp.tanh(0.5 * logit)


def bounded(xp: Any, logit: Array, bound: float) -> Array:
    return bound * xp.tanh(logit / bound)


def dead_zone(lib: ArrayLibrary, logit: Array) -> Array:
    """Exactly 0 for most ops, which need no workspace, yet with a gradient that can leave 0."""
    value, zero = lib.detach(logit - 0.05).clip(0, 16), logit - lib.detach(logit)
    return value + lib.xp.where(value > 0, zero, 0.3 * zero)
