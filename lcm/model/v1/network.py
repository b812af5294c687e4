"""The network of version 1, as a function of its weights. Their first dimension is the members."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lcm.model.batch import Table
from lcm.model.network import bounded, cached_share, dead_zone, pace_ms
from lcm.model.structure import ABSENT

_TERMS = 6
_HOST, _WORKSPACE_SCALE, _WORKSPACE_EXTRA, _SPREAD, _CACHE_REACH, _HEADS = range(_TERMS, _TERMS + 6)


class OutputV1(NamedTuple):
    """The members' mean for each op, but for the last two."""

    alone_ms: np.ndarray
    host_ms: np.ndarray
    workspace_bytes: np.ndarray
    risks: np.ndarray
    site_ms: np.ndarray
    memory_factor: np.ndarray


def run(
    weights: dict[str, Tensor], op_table: Table, site_table: Table, on_cpu: bool, messages: bool
) -> OutputV1:
    """On one graph. A site's `ops` are its own, the one before it, and the writers of its two inputs."""
    ops, sites = (
        {
            name: torch.from_numpy(each.astype("f4") if each.dtype.kind == "f" else each)
            for name, each in table.items()
        }
        for table in (op_table, site_table)
    )
    op, repeats = sites["ops"][:, 0], sites["repeats"]

    def linear(name: str, rows: Tensor) -> Tensor:
        bias = weights.get(f"{name}.bias")
        return rows @ weights[f"{name}.weight"].mT + (0 if bias is None else bias[:, None])

    def time_ms(rows: Tensor | slice, logits: Tensor, cached: Tensor) -> Tensor:
        least, expected = ops["least_ms"][rows], ops["expected_ms"][rows]
        return pace_ms(least + (expected - least) * bounded(logits, 6).exp(), cached)

    vectors = weights["tokens.weight"][:, ops["tokens"]]
    shifts, direct = vectors.sum(2).tensor_split([-_HEADS], -1)
    outputs = shifts.new_empty(*shifts.shape[:2], weights["experts.0.heads.bias"].shape[1])
    novelty = shifts.new_empty(shifts.shape[:2])
    for expert in ops["expert"].unique().tolist():
        rows, name, depth = ops["expert"] == expert, f"experts.{expert}", 0
        state = functional.silu(linear(f"{name}.entry", ops["features"][rows]) + shifts[:, rows])
        while f"{name}.hidden.{depth}.weight" in weights:
            state, depth = state + functional.silu(linear(f"{name}.hidden.{depth}", state)), depth + 1
        outputs[:, rows] = linear(f"{name}.heads", state)
        novelty[:, rows] = (state @ weights["whitening"][:, expert]).square().mean(-1).sqrt()
    met = vectors[:, :, 0, :1] + vectors[:, :, -1, :1] != 0
    heads = (outputs[..., :_HEADS] + direct) * torch.where(met, 1.0, 0.4)
    sent, state = outputs[..., _HEADS:].chunk(2, -1)
    state, reach = state.tanh()[:, op], bounded(heads[..., _CACHE_REACH], 1.5)

    alone_ms = time_ms(slice(None), heads[..., :_TERMS], cached_share(ops["slack"] + reach))
    site_ms = alone_ms[:, op]
    if messages:
        sender, site, edges = _edges(ops, sites)
        each = functional.silu(sent[:, sender] + state[:, site] + linear("messages.edge", edges))
        context = linear("context", torch.zeros_like(state).index_add_(1, site, each))
        context = bounded(context.chunk(2, -1)[on_cpu], 1.5)
        context[..., 0] *= on_cpu
        shares, own = ops["input_shares"][op], cached_share(ops["slack"] + reach)[:, op]
        cached = (shares * cached_share(sites["slack"] + reach[:, op, None])).sum(-1) + (
            1 - shares.sum(1)
        ) * own
        site_ms = time_ms(op, heads[:, op, :_TERMS] + context, cached)
    share = functional.normalize(site_ms * repeats, p=1)[:, None]
    readout = linear("readout", share @ state).chunk(2, -1)[on_cpu].tanh()[:, 0] * (repeats.sum() > 1)
    site_ms = site_ms * (0.1 * readout[:, :1] * (on_cpu | ~ops["compute_bound"][op])).exp()

    workspace = ops["workspace_bytes"] * bounded(heads[..., _WORKSPACE_SCALE], 3).exp()
    workspace += ops["moved_bytes"] * dead_zone(heads[..., _WORKSPACE_EXTRA])
    excess = (alone_ms / ops["roofline_ms"]).log().abs().clamp(max=3) + 0.3
    risks = torch.stack([(bounded(heads[..., _SPREAD], 3) - 3).exp(), novelty + 1e-3, excess], -1)
    means = (
        alone_ms.log().mean(0).exp(),
        ops["host_ms"] * bounded(heads[..., _HOST], 1.5).mean(0).exp(),
        workspace.median(0).values,
        risks.mean(0),
        site_ms.log().mean(0).exp(),
        (0.03 * readout[:, 1].mean()).exp(),
    )
    return OutputV1(*(each.double().numpy() for each in means))


def _edges(ops: dict[str, Tensor], sites: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    op, neighbours = sites["ops"][:, 0], sites["ops"][:, 1:]
    shares = functional.pad(ops["input_shares"][op], (1, 0), value=1.0)
    site, slot = ((shares > 0.04) & (neighbours[:, :1] != ABSENT)).nonzero().unbind(1)
    resident = neighbours[site, slot] == ABSENT
    sender = torch.where(resident, op[site], neighbours[site, slot])
    slack = torch.cat([ops["slack"][op, None], sites["slack"]], 1)[site, slot]
    numbers = [resident, shares[site, slot], slack.clamp(-4, 8) / 4, ops["slack"][sender].clamp(-4, 8) / 4]
    return sender, site, torch.cat([functional.one_hot(slot, 3), torch.stack(numbers, 1)], 1)
