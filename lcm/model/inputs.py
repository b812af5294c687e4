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
_SITE_COLUMNS = "whole in_step leads slack workspace_bytes"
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
    edge_index: Array
    """(2, edges): the sender and the site."""
    edges: Array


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
    shares, slack = np.ones((len(rows), EDGES), "f4"), ops["slack"][site_op, None].repeat(EDGES, 1)
    shares[:, 1:3], slack[:, 1:3] = ops["input_shares"][site_op], sites["slack"]
    present = ends[:, NEIGHBOURS] != ABSENT
    present[:, 1:3] = shares[:, 1:3] > _LEAST_SHARE
    present[sites["in_step"] == 0] = False
    site, slot = present.nonzero()
    # A weight has no writer, but its edge still says how cold it is: it loops back to its reader.
    writer = ends[:, NEIGHBOURS][present]
    senders, sender = renumbered(np.where(writer == ABSENT, ends[site, OP], writer))
    reach = slack[present]
    numbers = [writer == ABSENT, shares[present], reach.clip(-4, 8) / 4, reach.clip(-1.5, 1.5)]
    return Inputs(
        experts={at: slice(start, end) for at, (start, end) in enumerate(ends_of_experts) if start < end},
        tokens=np.array([ids_of(batch.groups[each]) for each in groups.tolist()]),
        ops=ops,
        sites=sites,
        senders=batch.ops["summary"][senders],
        edge_index=np.array([sender, site]),
        edges=np.array([*(slot == np.arange(EDGES)[:, None]), *numbers], "f4").T.copy(),
    )
