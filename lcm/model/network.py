"""The GNN. It never gives a time directly: it scales the terms of a physical formula, within bounds.

Every weight and every result has the ensemble's members as its first dimension, so they run as one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lcm.model.inputs import EDGE_FEATURES, Inputs
from lcm.model.priors import Terms
from lcm.model.setting import EXPERTS, Tokens

FAMILIES = ("tuned", "gemm", "older", "generic", "special", "direct", "looped")
"""The kinds of kernel that a library chooses between. `training.kernels` tells them by their names."""

_TERMS = len(Terms._fields)
_GAP_MS = 0.001
_WHOLE_FEATURES = 3
_MOST_SLOWDOWN = 0.25


class _Heads(NamedTuple):
    terms: Tensor
    family_logits: Tensor
    family_shifts: Tensor
    workspace: Tensor
    spread: Tensor
    cache_reach: Tensor


_HEAD_SIZES = (_TERMS, len(FAMILIES), len(FAMILIES), 2, 1, 1)
_HEADS = sum(_HEAD_SIZES)

Propagate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""(senders, sites, edge index, edges) to the sum of the messages at each site."""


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


class Output(NamedTuple):
    """Each is (members, sites, ...)."""

    time_ms: Tensor
    alone_ms: Tensor
    """Without its neighbours."""
    floor_ms: Tensor
    family_logits: Tensor
    family_shifts: Tensor
    """How much longer each family would take than `time_ms`, as the log of the time above the floor."""
    idle_ms: Tensor
    """What a step takes beyond the kernel's profiled time: the gap before it, and a clock that has sunk."""
    workspace_bytes: Tensor
    log_spread: Tensor
    """The error that training met on ops like it. Calibration turns this into an interval."""
    embedding: Tensor
    """(members, ops, width)."""
    departure: Tensor
    """How far the corrections that few labels constrain are from none. Training keeps it small."""


class Linears(nn.Module):
    """A linear layer for each member and expert."""

    def __init__(self, members: int, experts: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        weight = torch.empty(members, experts, inputs, outputs)
        if not weight.is_meta:  # Arithmetic on a meta tensor imports torch._dynamo, which takes seconds.
            weight = weight.uniform_(-1, 1) * gain * inputs**-0.5
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(torch.zeros(members, experts, 1, outputs))

    def forward(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """`parts` has each expert's (members, rows, inputs)."""
        layers = zip(parts, self.weight.unbind(1), self.bias.unbind(1), strict=True)
        return [torch.baddbmm(bias, rows, weight) for rows, weight, bias in layers]

    def one(self, rows: Tensor) -> Tensor:
        return self([rows.expand(len(self.weight), -1, -1)])[0]


def message(sender: Tensor, site: Tensor, edge: Tensor) -> Tensor:
    return functional.silu(sender + site + edge)


def scatter_messages(senders: Tensor, sites: Tensor, index: Tensor, edges: Tensor) -> Tensor:
    """The sum that `training.propagation` takes, without the seconds that its import costs."""
    sent = message(senders.index_select(1, index[0]), sites.index_select(1, index[1]), edges)
    return torch.zeros_like(sites).index_add_(1, index[1], sent)


class Gnn(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        members, experts, width, context = shape.members, len(EXPERTS), shape.width, shape.context_width
        # A token shifts its expert's first layer, and the heads directly. Token 0 is the unknown one.
        self.tokens = nn.Parameter(torch.zeros(members, shape.tokens, width + _HEADS))
        self.entry = Linears(members, experts, shape.features, width)
        self.hidden = nn.ModuleList(Linears(members, experts, width, width) for _ in range(shape.depth))
        # These start at zero, so that an untrained network gives the priors.
        self.heads = Linears(members, experts, width, _HEADS, gain=0)
        self.context = Linears(members, 1, context, _TERMS + 1, gain=0)
        self.slowdown = Linears(members, 1, _WHOLE_FEATURES, 1, gain=0)
        self.log_gap = nn.Parameter(torch.zeros(members, 1))

        self.listener = Linears(members, experts, width, 2 * context)
        self.sender = Linears(members, 1, shape.summary_features, context)
        self.edge = Linears(members, 1, EDGE_FEATURES, context)
        self.update = Linears(members, 1, context + _WHOLE_FEATURES, context)
        # For each expert, the map under which the embeddings of its training ops have unit covariance.
        self.whitening: Tensor
        self.register_buffer("whitening", torch.zeros(members, experts, width, width))

    @staticmethod
    def of(shape: Shape, state: dict[str, Tensor]) -> "Gnn":
        """The frozen network with these weights. Building it draws no random numbers."""
        with torch.device("meta"):
            network = Gnn(shape)
        network.load_state_dict(state, assign=True)
        return network.requires_grad_(False).eval()

    @staticmethod
    def join(members: Sequence["Gnn"]) -> "Gnn":
        states = [member.state_dict() for member in members]
        state = {name: torch.cat([each[name] for each in states]) for name in states[0]}
        return Gnn.of(replace(members[0].shape, members=len(state["tokens"])), state)

    def member(self, index: int) -> "Gnn":
        state = {name: each[index : index + 1].clone() for name, each in self.state_dict().items()}
        return Gnn.of(replace(self.shape, members=1), state)

    def forward(self, inputs: Inputs, propagate: Propagate = scatter_messages) -> Output:
        op, sites = inputs.sites["op"], inputs.sites
        embedding, raw_heads, listeners = self._encode(inputs)
        heads = _Heads(*raw_heads.index_select(1, op).split(_HEAD_SIZES, -1))
        ops = {name: column[op] for name, column in inputs.ops.items() if name != "features"}
        on_gpu = ops["expert"] != EXPERTS.index("cpu")

        # The library chooses a family of kernels, and the network can be unsure which.
        shifts = bounded(heads.family_shifts, 5) * ops["cliff_depth"][:, None]
        shift = (heads.family_logits.softmax(-1) * shifts).sum(-1)

        def time_ms(logits: Tensor, cached: Tensor) -> tuple[Tensor, Tensor]:
            least = ops["least_ms"]
            floor = pace_ms(least, cached.detach())
            above = pace_ms(least + (ops["expected_ms"] - least) * bounded(logits, 6).exp(), cached) - floor
            return floor + above.clamp_min(1e-9) * shift.exp(), floor

        reach = bounded(heads.cache_reach, 1.5)
        cached = cached_share(ops["slack"] + reach[..., 0])
        alone_ms, floor_ms = time_ms(heads.terms, cached)
        site_ms, context = alone_ms, torch.zeros_like(alone_ms)[..., None]
        if self.shape.message_passing:
            context = self._context(inputs, listeners.index_select(1, op), propagate)
            shares = ops["input_shares"]
            cached = (shares * cached_share(sites["slack"] + reach)).sum(-1) + (1 - shares.sum(-1)) * cached
            # Only the clock changes the rate of a GPU's matrix units, and not by much.
            compute = context[..., :1] * torch.where(on_gpu, 0.15, 1.0)[:, None]
            site_ms, floor_ms = time_ms(heads.terms + torch.cat([compute, context[..., 1:-1]], -1), cached)
            site_ms = floor_ms + (site_ms - floor_ms) * context[..., -1].mul(0.3).exp()

        slowdown = _MOST_SLOWDOWN * torch.sigmoid(self.slowdown.one(sites["whole"])[..., 0] - 2.5)
        gaps_ms = _GAP_MS * bounded(self.log_gap, 1).exp() * ops["launches"]
        scale, extra = (heads.workspace * (ops["learns_workspace"] & sites["leads"])[:, None]).unbind(-1)
        workspace = sites["workspace_bytes"] * bounded(scale, 4).exp() + ops["moved_bytes"] * dead_zone(extra)
        return Output(
            time_ms=site_ms,
            alone_ms=alone_ms,
            floor_ms=floor_ms,
            family_logits=heads.family_logits,
            family_shifts=shifts - shift[..., None],
            idle_ms=gaps_ms + site_ms * slowdown * (sites["in_step"] & on_gpu),
            workspace_bytes=workspace,
            log_spread=bounded(heads.spread[..., 0], 3) - 2.5,
            embedding=embedding,
            departure=(on_gpu * (4 * scale.abs() + 4 * extra.square())).mean() + context.square().mean(),
        )

    def novelty(self, inputs: Inputs, embedding: Tensor) -> Tensor:
        """(members, ops): how far each op reaches into directions that the training ops leave empty."""
        parts = zip(embedding.split(inputs.expert_sizes, 1), self.whitening.unbind(1), strict=True)
        return torch.cat([(rows @ whitening).square().mean(-1).sqrt() for rows, whitening in parts], 1)

    def _encode(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """Each op's last hidden state, its heads, and what it hears its neighbours with."""
        sizes, group, width = inputs.expert_sizes, inputs.ops["group"], self.shape.width
        vectors = [
            functional.embedding_bag(inputs.tokens, each, mode="sum", padding_idx=0) for each in self.tokens
        ]
        shifts, direct = torch.stack(vectors).index_select(1, group).split([width, _HEADS], -1)
        entered = self.entry(inputs.ops["features"].expand(len(self.tokens), -1, -1).split(sizes, 1))
        states = [functional.silu(a + b) for a, b in zip(entered, shifts.split(sizes, 1), strict=True)]
        for layer in self.hidden:
            states = [a + functional.silu(b) for a, b in zip(states, layer(states), strict=True)]
        # A kernel whose token never moved from zero is one that training never met. It stays near its prior.
        met = self.tokens[:, inputs.tokens[:, Tokens._fields.index("variant")], :1][:, group] != 0
        heads = (torch.cat(self.heads(states), 1) + direct) * torch.where(met, 1.0, 0.5)
        embedding = heads[..., :0] if self.training else torch.cat(states, 1)
        return embedding, heads, torch.cat(self.listener(states), 1)

    def _context(self, inputs: Inputs, listeners: Tensor, propagate: Propagate) -> Tensor:
        """What a site's neighbours and its step as a whole do to each of its terms, and to all of them."""
        hearing, state = listeners.chunk(2, -1)
        senders, edges = self.sender.one(inputs.senders), self.edge.one(inputs.edges)
        gathered = propagate(senders, hearing.contiguous(), inputs.edge_index, edges)
        whole = inputs.sites["whole"].expand(len(gathered), -1, -1)
        state = functional.silu(state + self.update.one(torch.cat([gathered, whole], -1)))
        return bounded(self.context.one(state), 1.5) * inputs.sites["in_step"][:, None]


def pace_ms(terms: Tensor, cached: Tensor) -> Tensor:
    """The busiest of the three resources sets a kernel's pace. Launches and helper kernels come on top."""
    compute, memory, cache, lanes, extra, launch = terms.unbind(-1)
    memory = memory + (cache - memory) * cached
    busiest = torch.maximum(torch.maximum(compute, memory), lanes).detach()
    cubes = (compute / busiest).pow(3) + (memory / busiest).pow(3) + (lanes / busiest).pow(3)
    return launch + busiest * (cubes.log() / 3).exp() + extra * (1 - 0.5 * cached)


def cached_share(slack: Tensor) -> Tensor:
    """How much of a tensor is still in the cache, from the octaves by which the cache is large enough."""
    return torch.sigmoid(2.5 * (slack - 0.3))


def bounded(logit: Tensor, bound: float) -> Tensor:
    return bound * torch.tanh(logit / bound)


def dead_zone(logit: Tensor) -> Tensor:
    """Exactly 0 for most ops, which need no workspace, yet with a gradient that can leave 0."""
    value = (logit - 0.05).clamp(0, 16)
    return value.detach() + (logit - logit.detach()) * torch.where(value > 0, 1.0, 0.3)
