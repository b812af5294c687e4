"""What a bundle says of each site of a batch: its members' mean, and how sure that is."""

from typing import NamedTuple

import numpy as np

from lcm.model.batch import Batch
from lcm.model.bundle import Bundle
from lcm.model.calibration import Line
from lcm.model.coverage import Widening, widening
from lcm.model.inputs import inputs_of
from lcm.model.priors import formula_ms
from lcm.model.setting import EXPERTS, Setting

OP_RISKS = ("spread", "novelty", "excess", "cliff", "scarcity")
"""The error that training met on such ops, how unlike all of them this one is, how much of its time the
roofline does not explain, how far apart the kernels are that the library may choose, and how few such
kernels were timed."""
STEP_RISKS = ("summed spread", "independent spread", "novelty")
"""The ops' spreads by their share of the time, were their errors to add up and were they independent."""


class Opinion(NamedTuple):
    """The network's part. Arrays have one entry for each site."""

    time_ms: np.ndarray
    alone_ms: np.ndarray
    idle_ms: np.ndarray
    workspaces: np.ndarray
    """(2, members, sites): what `workspace_bytes` takes."""
    risks: np.ndarray


class Assessment(NamedTuple):
    """Arrays have one entry for each site, unless they say otherwise."""

    opinion: Opinion
    share: np.ndarray
    """Of its step's time on the device."""
    op_spread: np.ndarray
    step_spread: np.ndarray
    """What it adds to its step's spread, for each unit of its time."""
    step_risks: np.ndarray
    """For each graph."""
    widening: Widening
    """For each op."""


def consult(bundle: Bundle, batch: Batch) -> Opinion:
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
    return Opinion(time_ms, alone_ms, idle_ms, workspaces, risks)


def workspace_bytes(workspaces: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """The members' median. Where nothing is learned the factor is 1, and the rule stands to the byte."""
    factor, extra_bytes = workspaces
    return np.sort(priors * factor + extra_bytes, 0)[(len(factor) - 1) // 2]


def _trimmed_mean(values: np.ndarray) -> np.ndarray:
    """Over the members. Far from its labels one may stray a long way, so the two outermost do not count."""
    if (members := values.shape[1]) < 4:
        return values.mean(1)
    return (values.sum(1) - values.max(1) - values.min(1)) / (members - 2)


def assess(bundle: Bundle, batch: Batch, setting: Setting, opinion: Opinion) -> Assessment:
    ops, op, graph = batch.ops, batch.site_ops, batch.site_graphs
    wider = widening(
        bundle.coverage, bundle.token_ids, batch.groups, ops["group"], ops["roofline_ms"], setting
    )
    if wider.unbacked.any():  # The network knows nothing of these, so a plain formula stands in.
        unbacked, plain_ms = wider.unbacked[op], formula_ms(ops["roofline_ms"][op])
        times = {
            name: np.where(unbacked, plain_ms, getattr(opinion, name)) for name in ("time_ms", "alone_ms")
        }
        opinion = opinion._replace(**times)
    time_ms = opinion.time_ms * batch.sites["repeats"]
    share = time_ms / np.bincount(graph, time_ms)[graph]

    own, expert = np.empty(len(op)), ops["expert"][op]
    for index in np.bincount(expert).nonzero()[0].tolist():
        rows = expert == index
        own[rows] = bundle.calibration.ops.get(EXPERTS[index], Line())(opinion.risks[rows])
    op_spread = np.hypot(own, wider.op_spread[op])

    # The sites of one op share its error, so they count as one.
    is_first = np.ones(len(op), bool)  # They lie together.
    is_first[1:] = (op[1:] != op[:-1]) | (graph[1:] != graph[:-1])
    same = is_first.cumsum() - 1
    op_share = np.bincount(same, share)
    error = share * opinion.risks[:, 0]
    independent = np.sqrt(np.bincount(graph[is_first], np.bincount(same, error) ** 2))
    risks = np.array(
        [np.bincount(graph, error), independent, np.bincount(graph, share * opinion.risks[:, 1])]
    ).T
    whole, added = bundle.calibration.step_line(setting.device, setting.step)(risks), wider.step_spread[op]

    def shared_out(total: np.ndarray, by: np.ndarray) -> np.ndarray:
        return by * (total / np.bincount(graph, share * by))[graph]

    # What training never saw is an error of its own. A step that is mostly one op is as unsure as that op.
    widened = np.hypot(whole, np.bincount(graph, share * added))
    step_spread = shared_out(widened, np.hypot(shared_out(whole, own), added))
    step_spread = np.maximum(step_spread, op_share[same] * op_spread)
    step_spread = np.where(batch.sites["in_step"], step_spread, op_spread)
    return Assessment(opinion, share, np.maximum(op_spread, step_spread), step_spread, risks, wider)
