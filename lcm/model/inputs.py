"""Some sites of a batch as the network's tensors: their ops, and the edges that lead to them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lcm.model.batch import Batch
from lcm.model.setting import EXPERTS, Tokens
from lcm.model.structure import ABSENT, EDGES, NEIGHBOURS, OP

EDGE_FEATURES = EDGES + 4

_OP_COLUMNS = """expert features least_ms expected_ms cliff_depth input_shares slack learns_workspace
    moved_bytes launches"""
_LEAST_SHARE = 0.04
"""An input with less of an op's bytes has no edge."""


class Inputs(NamedTuple):
    expert_sizes: list[int]
    """The ops are in the order of their experts."""
    tokens: Tensor
    """(groups, Tokens): ids, of which 0 is the unknown token."""
    ops: dict[str, Tensor]
    sites: dict[str, Tensor]
    """`sites["op"]` indexes `ops`."""
    senders: Tensor
    """The summaries of the ops that edges come from."""
    edge_index: Tensor
    """(2, edges): the sender and the site."""
    edges: Tensor


def inputs_of(
    batch: Batch, rows: np.ndarray, ids_of: Callable[[Tokens], Sequence[int]], device: str = "cpu"
) -> Inputs:
    ends, slack = batch.sites["ops"][rows], batch.sites["slack"][rows]
    own, site_op = np.unique(ends[:, OP], return_inverse=True)
    order = np.argsort(batch.ops["expert"][own], kind="stable")
    own, site_op = own[order], np.argsort(order)[site_op]
    ops = {name: batch.ops[name][own] for name in _OP_COLUMNS.split()}
    groups, ops["group"] = np.unique(batch.ops["group"][own], return_inverse=True)
    sites = {name: batch.sites[name][rows] for name in ("whole", "in_step", "leads")}
    sites |= {"op": site_op, "slack": slack, "workspace_bytes": batch.sites["workspace_bytes"][rows]}

    # The edges come from the kernel before, the two inputs' writers, and the result's reader.
    shares, own_slack = np.ones((len(rows), EDGES), "f4"), ops["slack"][site_op, None]
    shares[:, 1:3] = ops["input_shares"][site_op]
    present = ends[:, NEIGHBOURS] != ABSENT
    present[:, 1:3] = shares[:, 1:3] > _LEAST_SHARE
    site, slot = np.nonzero(present & sites["in_step"][:, None])
    # A weight has no writer, but its edge still says how cold it is: it loops back to its reader.
    sender = ends[:, NEIGHBOURS][site, slot]
    resident = sender == ABSENT
    senders, sender = np.unique(np.where(resident, ends[site, OP], sender), return_inverse=True)
    reach = np.concatenate([own_slack, slack, own_slack], 1)[site, slot]
    numbers = [resident, shares[site, slot], reach.clip(-4, 8) / 4, reach.clip(-1.5, 1.5)]

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype("f4", copy=False) if values.dtype.kind == "f" else values).to(
            device
        )

    return Inputs(
        expert_sizes=np.bincount(ops["expert"], minlength=len(EXPERTS)).tolist(),
        tokens=tensor(np.array([ids_of(batch.groups[each]) for each in groups.tolist()])),
        ops={name: tensor(column) for name, column in ops.items()},
        sites={name: tensor(column) for name, column in sites.items()},
        senders=tensor(batch.ops["summary"][senders]),
        edge_index=tensor(np.stack([sender, site])),
        edges=tensor(np.column_stack([np.eye(EDGES)[slot], *numbers])),
    )
