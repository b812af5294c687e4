"""Some sites of a batch as the network's inputs: their ops, and the edges that lead to them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lcm.model.arrays import Array
from lcm.model.batch import Batch, renumbered
from lcm.model.kernels import ABSENT
from lcm.model.setting import EXPERTS, Tokens
from lcm.model.structure import EDGES, NEIGHBOURS, OP

EDGE_FEATURES = EDGES + 4
WHOLE_FEATURES = 3

_OP_COLUMNS = (
    "features least_ms expected_ms cliff_depth input_shares slack learns_workspace moved_bytes launches"
)
_SITE_COLUMNS = "whole in_step leads slack"
_LEAST_SHARE = 0.04
"""An input with less of an op's bytes has no edge."""


class Inputs(NamedTuple):
    """Every array is of float32, unless it holds indices."""

    experts: dict[int, slice]
    """The rows of `ops` that belong to each expert."""
    tokens: Array
    """(groups, Tokens): ids, of which 0 is the unknown token."""
    ops: dict[str, Array]
    sites: dict[str, Array]
    """`sites["op"]` indexes `ops`."""
    senders: Array
    """The summaries of the ops that edges come from."""
    sources: Array
    """(EDGES, sites): the row of `senders` that each of a site's edges comes from, or ABSENT."""
    edges: Array
    """(EDGES, sites, features)."""


def inputs_of(batch: Batch, rows: np.ndarray, ids_of: Callable[[Tokens], Sequence[int]]) -> Inputs:
    ends = batch.sites["ops"][rows]
    own, site_op = renumbered(ends[:, OP])
    expert = batch.ops["expert"][own]
    order = expert.argsort(kind="stable")
    own, site_op = own[order], order.argsort()[site_op]
    ends_of_experts = pairwise(expert[order].searchsorted(range(len(EXPERTS) + 1)).tolist())
    ops = {name: batch.ops[name][own].astype("f4", copy=False) for name in _OP_COLUMNS.split()}
    ops["on_gpu"] = (expert[order] != EXPERTS.index("cpu")).astype("f4")
    groups, ops["group"] = renumbered(batch.ops["group"][own])
    sites = {name: batch.sites[name][rows].astype("f4", copy=False) for name in _SITE_COLUMNS.split()}
    sites["op"] = site_op

    # The edges come from the kernel before, the two inputs' writers, and the result's reader.
    edges = np.zeros((EDGES, len(rows), EDGE_FEATURES), "f4")
    edges[range(EDGES), :, range(EDGES)] = 1
    is_weight, share, wide_slack, narrow_slack = edges.transpose(2, 0, 1)[EDGES:]
    share[:], wide_slack[:] = 1, ops["slack"][site_op]
    share[1:3], wide_slack[1:3] = ops["input_shares"][site_op].T, sites["slack"].T
    narrow_slack[:] = np.minimum(np.maximum(wide_slack, -1.5), 1.5)
    wide_slack[:] = np.minimum(np.maximum(wide_slack, -4), 8) / 4
    # A weight has no writer, but its edge still says how cold it is: it loops back to its reader.
    sources = ends[:, NEIGHBOURS].T.copy()
    is_weight[:] = sources == ABSENT
    sources[1:3] = np.where(
        share[1:3] > _LEAST_SHARE, np.where(is_weight[1:3], ends[:, OP], sources[1:3]), ABSENT
    )
    sources[:, sites["in_step"] == 0] = ABSENT
    present = sources != ABSENT
    senders, sources[present] = renumbered(sources[present])
    return Inputs(
        experts={at: slice(start, end) for at, (start, end) in enumerate(ends_of_experts) if start < end},
        tokens=np.array([ids_of(batch.groups[each]) for each in groups.tolist()]),
        ops=ops,
        sites=sites,
        senders=batch.ops["summary"][senders],
        sources=sources,
        edges=edges,
    )
