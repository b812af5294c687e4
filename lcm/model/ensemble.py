"""What the members of a bundle say together of each site of a batch."""

from typing import NamedTuple

import numpy as np

from lcm.model.batch import Batch
from lcm.model.bundle import Bundle
from lcm.model.inputs import inputs_of

OP_RISKS = ("spread", "novelty", "excess", "cliff", "scarcity")
"""The error that training met on such ops, how unlike all of them this one is, how much of its time the
roofline does not explain, how far apart the kernels are that the library may choose, and how few such
kernels were timed."""


class SiteTimes(NamedTuple):
    """The network's part. Arrays have one entry for each site."""

    time_ms: np.ndarray
    alone_ms: np.ndarray
    idle_ms: np.ndarray
    workspaces: np.ndarray
    """(2, members, sites): what `workspace_bytes` takes."""
    risks: np.ndarray


def predict_sites(bundle: Bundle, batch: Batch) -> SiteTimes:
    inputs = inputs_of(batch, np.arange(len(batch.site_ops)), bundle.ids_of)
    output = bundle.network(inputs)
    members = len(output.time_ms)
    times = np.log([output.time_ms, output.alone_ms, output.idle_ms + 1e-12])
    time_ms, alone_ms, idle_ms = np.exp(_trimmed_mean(times), dtype=float)
    cliff = np.sqrt((output.family_chances * output.family_shifts**2).sum(0))
    cliff *= 1 - output.floor_ms / output.time_ms
    novelty = bundle.network.novelty(output.embeddings).take(inputs.sites["op"], 1)
    log_spread, novelty, cliff = np.array([output.log_spread, novelty, cliff]).sum(1) / members
    excess = np.abs(np.log(alone_ms / batch.ops["roofline_ms"][batch.site_ops]))
    scarcity = np.array([*map(bundle.coverage.scarcity, batch.groups)])[batch.ops["group"][batch.site_ops]]
    risks = np.array(
        [np.exp(log_spread), novelty + 1e-3, np.minimum(excess, 3) + 0.3, cliff + 0.05, scarcity]
    ).T
    workspaces = np.array([output.workspace_factor, output.extra_workspace_bytes])
    return SiteTimes(time_ms, alone_ms, idle_ms, workspaces, risks)


def workspace_bytes(workspaces: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """The members' median. Where nothing is learned the factor is 1, and the rule stands to the byte."""
    factor, extra_bytes = workspaces
    return np.sort(priors * factor + extra_bytes, 0)[(len(factor) - 1) // 2]


def _trimmed_mean(values: np.ndarray) -> np.ndarray:
    """Over the members. Far from its labels one may stray a long way, so the two outermost do not count."""
    if (members := values.shape[1]) < 4:
        return values.mean(1)
    return (values.sum(1) - values.max(1) - values.min(1)) / (members - 2)
