"""The network on torch, so that it has gradients. Messages are passed by torch-geometric."""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lcm.model.arrays import ArrayLibrary
from lcm.model.inputs import Inputs
from lcm.model.network import Gnn

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # It calls torch.jit.script.
    from torch_geometric.nn import MessagePassing


class _Messages(MessagePassing):
    def forward(self, senders: Tensor, sites: Tensor, index: Tensor, edges: Tensor) -> Tensor:
        return self.propagate(index, x=(senders, sites), edges=edges)

    def message(self, x_j: Tensor, x_i: Tensor, edges: Tensor) -> Tensor:
        return functional.silu(x_j + x_i + edges)


class TorchLibrary(ArrayLibrary):
    xp = torch

    def __init__(self) -> None:
        self._messages = _Messages(aggr="sum")

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        return table.index_select(1, rows.flatten()).unflatten(1, rows.shape)

    def channels_first(self, values: Tensor) -> Tensor:
        return values.movedim(-1, 0).contiguous()

    def detach(self, values: Tensor) -> Tensor:
        return values.detach()

    def at_least(self, values: Tensor, least: float) -> Tensor:
        return values.clamp_min(least)

    def softmax(self, logits: Tensor) -> Tensor:
        return logits.softmax(0)

    def silu(self, values: Tensor) -> Tensor:
        return functional.silu(values)

    def sum_messages(
        self, senders: Tensor, sites: Tensor, sources: Tensor, edges: Tensor, weight: Tensor
    ) -> Tensor:
        """For one member, which is what is trained at a time."""
        slot, site = (sources >= 0).nonzero().unbind(1)
        index = torch.stack([sources[slot, site], site])
        return self._messages(senders[0], sites[0], index, edges[slot, site] @ weight[0])[None]


def trainable(network: Gnn, device: str = "cpu") -> Gnn:
    """A copy whose weights are tensors that require gradients."""
    weights = {
        name: torch.tensor(each, device=device, requires_grad=True) for name, each in network.weights.items()
    }
    return Gnn(network.shape, weights, TorchLibrary())


def frozen(network: Gnn) -> Gnn:
    return Gnn(network.shape, {name: each.numpy(force=True) for name, each in network.weights.items()})


def as_tensors(inputs: Inputs, device: str = "cpu") -> Inputs:
    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device)

    experts, tokens, ops, sites, *edges = inputs
    columns = ({name: tensor(column) for name, column in table.items()} for table in (ops, sites))
    return Inputs._make([experts, tensor(tokens), *columns, *map(tensor, edges)])
