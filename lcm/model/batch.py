"""Graphs as the arrays that the network takes: a table each of ops, sites and graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lcm.analytic.roofline import peak_flops_per_ms, precision_of
from lcm.analytic.work import Work, work_of
from lcm.analytic.workspace import workspace_prior
from lcm.graph import Op
from lcm.graph.kinds import base_name
from lcm.model import priors
from lcm.model.features import LAUNCH_MS, columns_of, features_of, logarithms, summaries_of
from lcm.model.rates import rates_of
from lcm.model.setting import EXPERTS, Setting, Tokens, tokens_of
from lcm.model.structure import ABSENT, CALL, DISTANCES, EDGES, OP, Structure

Table = dict[str, Any]
"""Columns of equal length."""


def select(table: Table, rows: np.ndarray) -> Table:
    return {name: column[rows] for name, column in table.items()}


def stack(tables: Sequence[Table]) -> Table:
    return {name: np.concatenate([each[name] for each in tables]) for name in tables[0]}


@dataclass(frozen=True)
class Batch:
    groups: list[Tokens]
    """`ops["group"]` indexes it."""
    ops: Table
    """Shared by the graphs. `sites["ops"]` indexes it, for the site's own op and then its neighbours."""
    sites: Table
    """Those of one graph lie together."""
    graphs: Table

    def __len__(self) -> int:
        return len(self.graphs["site_count"])

    @property
    def site_ops(self) -> np.ndarray:
        return self.sites["ops"][:, OP]

    @property
    def site_graphs(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.graphs["site_count"])

    def sites_of(self, graphs: np.ndarray) -> np.ndarray:
        counts = self.graphs["site_count"][graphs]
        return np.repeat(self.graphs["first_site"][graphs] - starts(counts), counts) + np.arange(counts.sum())

    def take(self, graphs: np.ndarray) -> "Batch":
        """The batch of these graphs, with only the ops that they use."""
        sites = select(self.sites, self.sites_of(graphs))
        present = sites["ops"] != ABSENT
        used, sites["ops"][present] = np.unique(sites["ops"][present], return_inverse=True)
        ops = select(self.ops, used)
        groups, ops["group"] = np.unique(ops["group"], return_inverse=True)
        return _batch([self.groups[each] for each in groups], ops, sites, select(self.graphs, graphs))

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        ops, sites, graphs = map(stack, zip(*((b.ops, b.sites, b.graphs) for b in batches), strict=True))
        groups: dict[Tokens, int] = {}
        renumbered = [np.array([groups.setdefault(each, len(groups)) for each in b.groups]) for b in batches]
        ops["group"] = np.concatenate(
            [new[b.ops["group"]] for new, b in zip(renumbered, batches, strict=True)]
        )
        first_op = starts(np.array([len(batch.ops["group"]) for batch in batches]))
        shift = np.repeat(first_op, [len(batch.site_ops) for batch in batches])
        sites["ops"] = np.where(sites["ops"] == ABSENT, ABSENT, sites["ops"] + shift[:, None])
        return _batch(list(groups), ops, sites, graphs)


def encode(structures: Sequence[Structure], setting: Setting) -> tuple[Batch, list[Op]]:
    """The batch for graphs in one setting, and the op behind each row of its op table."""
    rows: dict[Op, int] = {}
    local = np.array([rows.setdefault(op, len(rows)) for each in structures for op in each.ops] + [ABSENT])
    groups, ops = _op_table(list(rows), setting)

    site_count = np.array([len(each.sites) for each in structures])
    graph = np.repeat(np.arange(len(structures)), site_count)
    found = np.concatenate([each.sites for each in structures])
    own = found[:, : EDGES + 1]
    first_op = starts(np.array([len(each.ops) for each in structures]))
    site_ops = local[np.where(own == ABSENT, -1, own + first_op[graph, None])]
    # In octaves, how much larger the cache is than what was moved since an input was last touched.
    slack = np.log2(setting.device.cache_bytes) - (found[:, DISTANCES] - 0.5) / 2
    slack = np.where(found[:, DISTANCES] == ABSENT, ops["slack"][site_ops[:, :1]], slack)
    repeats = np.concatenate([np.bincount(each.kernel_sites) for each in structures])
    whole = _graph_features(ops, site_ops[:, OP], repeats, graph)
    sites = {
        "ops": site_ops,
        "slack": slack.astype("f4"),
        "repeats": repeats.astype("f4"),
        "whole": whole[graph],
        "in_step": (np.bincount(graph, repeats) > 1)[graph],
        "workspace_bytes": _workspaces(structures, setting),
        "leads": found[:, CALL] != ABSENT,
    }
    return _batch(groups, ops, sites, {"site_count": site_count}), list(rows)


def starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def _op_table(ops: list[Op], setting: Setting) -> tuple[list[Tokens], Table]:
    device, step = setting.device, setting.step
    # All but the sizes is shared by many ops, and is worked out once for each such group.
    numbers: dict[tuple[object, ...], int] = {}
    examples: list[tuple[str, Work, str]] = []
    member_of = []
    for op in ops:
        work = work_of(op)
        key = (op.name, work.variant, work.detail, work.dtype, work.matrix_flops > 0)
        member_of.append(numbers.setdefault(key, len(numbers)))
        if len(numbers) > len(examples):
            examples.append((base_name(op.name), work, precision_of(work, device, step)))
    groups, group = [tokens_of(*example, setting) for example in examples], np.array(member_of)
    precisions = np.array([precision for *_, precision in examples])[group]
    peak = np.array([peak_flops_per_ms(device, precision) for *_, precision in examples])[group]
    shortfalls = np.array([priors.shortfall_of(work, device) for _, work, _ in examples])[group]

    c = columns_of(ops, peak, shortfalls, rates_of(device), device.processors)
    least, expected = priors.term_bounds(c, precisions, setting)
    # On a GPU, rules give every workspace but those that cuDNN chooses for itself.
    chooses = [device.kind == "cpu" or work.kind in ("convolution", "rnn") for _, work, _ in examples]
    return groups, {
        "group": group,
        "expert": np.array([EXPERTS.index(each.expert) for each in groups])[group],
        "features": features_of(c, expected, setting),
        "summary": summaries_of(c, setting),
        "least_ms": least,
        "expected_ms": expected,
        "input_shares": (np.array([c.first_bytes, c.second_bytes]) / c.moved_bytes).T.astype("f4"),
        "slack": np.log2(device.cache_bytes / c.moved_bytes).astype("f4"),
        "cliff_depth": np.array([priors.cliff_depth(each.expert, step) for each in groups], "f4")[group],
        "learns_workspace": np.array(chooses)[group],
        "moved_bytes": c.moved_bytes.astype("f4"),
        "flops": np.where(c.matrix_flops > 0, c.matrix_flops, c.lane_ops).astype("f4"),
        "launches": (c.launches * (device.kind != "cpu")).astype("f4"),
        "roofline_ms": c.roofline_ms.astype("f4"),
        "compute_bound": c.compute_ms > c.memory_ms,
    }


def _graph_features(ops: Table, op: np.ndarray, repeats: np.ndarray, graph: np.ndarray) -> np.ndarray:
    """(graphs, 3): how hard each step drives the matrix units, how long it lasts, and its kernels' length.

    The first two set the device's power draw, and so its clock.
    """
    time_ms = (ops["roofline_ms"][op] + LAUNCH_MS) * repeats
    total_ms = np.bincount(graph, time_ms)
    load = np.bincount(graph, time_ms * ops["compute_bound"][op]) / total_ms
    scaled = logarithms((total_ms, -2, 7), (total_ms / np.bincount(graph, repeats) / LAUNCH_MS, 0, 7))
    return np.column_stack([load * 4 - 2, scaled]).astype("f4")


def _workspaces(structures: Sequence[Structure], setting: Setting) -> np.ndarray:
    known: dict[Op, int] = {}
    sizes = []
    for each in structures:
        for call in each.sites[:, CALL].tolist():
            if call != ABSENT and (op := each.calls[call]) not in known:
                known[op] = workspace_prior(op, setting.device, setting.step)
            sizes.append(0 if call == ABSENT else known[each.calls[call]])
    return np.array(sizes, np.float64)


def _batch(groups: list[Tokens], ops: Table, sites: Table, graphs: Table) -> Batch:
    return Batch(groups, ops, sites, graphs | {"first_site": starts(graphs["site_count"])})
