"""Message passing with torch-geometric, as training runs it."""

import warnings

from torch import Tensor

from lcm.model.network import message

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # it still calls torch.jit.script as it is imported
    from torch_geometric.nn import MessagePassing


class Propagation(MessagePassing):
    """Sums one member's messages on a bipartite graph, from the ops to the sites that they neighbour."""

    def __init__(self) -> None:
        super().__init__(aggr="sum")

    def forward(self, senders: Tensor, sites: Tensor, index: Tensor, edges: Tensor) -> Tensor:
        return self.propagate(index, x=(senders[0], sites[0]), edges=edges[0])[None]

    def message(self, x_j: Tensor, x_i: Tensor, edges: Tensor) -> Tensor:
        return message(x_j, x_i, edges)
