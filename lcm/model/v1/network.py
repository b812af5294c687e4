"""The network of version 1, as a function of its weights. Their first dimension is the members."""

from typing import NamedTuple

import numpy as np

from lcm.model.arrays import NUMPY
from lcm.model.batch import Table
from lcm.model.kernels import ABSENT
from lcm.model.network import bounded, cached_share, dead_zone, pace_ms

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


def run(weights: dict[str, np.ndarray], ops: Table, sites: Table, on_cpu: bool, messages: bool) -> OutputV1:
    """On one graph. A site's `ops` are its own, the one before it, and the writers of its two inputs."""
    op, repeats, silu = sites["ops"][:, 0], sites["repeats"], NUMPY.silu

    def linear(name: str, rows: np.ndarray) -> np.ndarray:
        bias = weights.get(f"{name}.bias")
        return rows.astype("f4") @ weights[f"{name}.weight"].swapaxes(1, 2) + (
            0 if bias is None else bias[:, None]
        )

    def time_ms(rows: np.ndarray | slice, logits: np.ndarray, cached: np.ndarray) -> np.ndarray:
        least, expected = ops["least_ms"][rows], ops["expected_ms"][rows]
        terms = least + (expected - least) * np.exp(bounded(np, logits, 6))
        return pace_ms(NUMPY, NUMPY.channels_first(terms), cached)

    vectors = weights["tokens.weight"][:, ops["tokens"]]
    shifts, direct = np.split(vectors.sum(2), [-_HEADS], -1)
    outputs = np.empty((*shifts.shape[:2], weights["experts.0.heads.bias"].shape[1]))
    novelty = np.empty(shifts.shape[:2])
    for expert in np.unique(ops["expert"]).tolist():
        rows, name, depth = ops["expert"] == expert, f"experts.{expert}", 0
        state = silu(linear(f"{name}.entry", ops["features"][rows]) + shifts[:, rows])
        while f"{name}.hidden.{depth}.weight" in weights:
            state, depth = state + silu(linear(f"{name}.hidden.{depth}", state)), depth + 1
        outputs[:, rows] = linear(f"{name}.heads", state)
        novelty[:, rows] = np.sqrt(np.square(state @ weights["whitening"][:, expert]).mean(-1))
    met = vectors[:, :, 0, :1] + vectors[:, :, -1, :1] != 0
    heads = (outputs[..., :_HEADS] + direct) * np.where(met, 1.0, 0.4)
    sent, state = np.split(outputs[..., _HEADS:], 2, -1)
    state, reach = np.tanh(state)[:, op], bounded(np, heads[..., _CACHE_REACH], 1.5)

    own = cached_share(np, ops["slack"] + reach)
    alone_ms = time_ms(slice(None), heads[..., :_TERMS], own)
    site_ms = alone_ms[:, op]
    if messages:
        edge = weights["messages.edge.weight"].swapaxes(1, 2)
        gathered = NUMPY.sum_messages(
            linear("messages.edge", np.zeros((1, edge.shape[1]))) + sent, state, *_edges(ops, sites), edge
        )
        context = bounded(np, np.split(linear("context", gathered), 2, -1)[on_cpu], 1.5)
        context[..., 0] *= on_cpu
        shares, of_inputs = ops["input_shares"][op], cached_share(np, sites["slack"] + reach[:, op, None])
        cached = (shares * of_inputs).sum(-1) + (1 - shares.sum(1)) * own[:, op]
        site_ms = time_ms(op, heads[:, op, :_TERMS] + context, cached)
    share = (site_ms * repeats / (site_ms @ repeats)[:, None])[:, None]
    readout = np.tanh(np.split(linear("readout", share @ state), 2, -1)[on_cpu])[:, 0] * (repeats.sum() > 1)
    site_ms = site_ms * np.exp(0.1 * readout[:, :1] * (on_cpu | ~ops["compute_bound"][op]))

    workspace = ops["workspace_bytes"] * np.exp(bounded(np, heads[..., _WORKSPACE_SCALE], 3))
    workspace += ops["moved_bytes"] * dead_zone(NUMPY, heads[..., _WORKSPACE_EXTRA])
    excess = np.abs(np.log(alone_ms / ops["roofline_ms"])).clip(max=3) + 0.3
    risks = np.stack([np.exp(bounded(np, heads[..., _SPREAD], 3) - 3), novelty + 1e-3, excess], -1)
    return OutputV1(
        np.exp(np.log(alone_ms).mean(0)),
        ops["host_ms"] * np.exp(bounded(np, heads[..., _HOST], 1.5).mean(0)),
        np.sort(workspace, 0)[(len(workspace) - 1) // 2],
        risks.mean(0),
        np.exp(np.log(site_ms).mean(0)),
        np.exp(0.03 * readout[:, 1].mean()),
    )


def _edges(ops: Table, sites: Table) -> tuple[np.ndarray, np.ndarray]:
    op, neighbours = sites["ops"][:, 0], sites["ops"][:, 1:].T
    shares, is_weight = np.vstack([np.ones(len(op)), ops["input_shares"][op].T]), neighbours == ABSENT
    sender, slack = np.where(is_weight, op, neighbours), np.vstack([ops["slack"][op], sites["slack"].T])
    numbers = [is_weight, shares, slack.clip(-4, 8) / 4, ops["slack"][sender].clip(-4, 8) / 4]
    edges = np.stack(np.broadcast_arrays(*np.eye(3)[..., None], *numbers), -1)
    return np.where((shares > 0.04) & ~is_weight[0], sender, ABSENT), edges
