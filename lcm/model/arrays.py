"""What the network needs of an array library beyond the names that NumPy and torch share."""

from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""


class ArrayLibrary:
    """For NumPy. Training has a subclass for torch."""

    xp: Any = np

    def take(self, table: Array, rows: Array) -> Array:
        """These rows of each member's table."""
        return table.take(rows, 1)

    def channels_first(self, values: Array) -> Array:
        """A copy with the last dimension in front."""
        return values.transpose(-1, *range(values.ndim - 1)).copy()

    def detach(self, values: Array) -> Array:
        return values

    def at_least(self, values: Array, least: float) -> Array:
        return np.maximum(values, least)

    def softmax(self, logits: Array) -> Array:
        """Over the first dimension."""
        powers = np.exp(logits - logits.max(0))
        return powers / powers.sum(0)

    def silu(self, values: Array) -> Array:
        """It may overwrite `values`."""
        values *= 0.5
        gate = np.tanh(values)
        gate += 1
        values *= gate
        return values

    def sum_messages(self, senders: Array, sites: Array, index: Array, edges: Array) -> Array:
        """At each site, the sum over its edges of silu(sender + site + edge). Edges are in order of site."""
        sender, site = index
        sent = np.zeros((len(edges), len(site) + 1, edges.shape[2]), edges.dtype)  # The last row pads.
        edges += self.take(senders, sender)
        edges += self.take(sites, site)
        sent[:, :-1] = self.silu(edges)
        rank = np.arange(len(site)) - site.searchsorted(site)
        incoming = np.full((rank.max(initial=0) + 1, sites.shape[1]), -1)
        incoming[rank, site] = np.arange(len(site))
        return self.take(sent, incoming).sum(1)


NUMPY = ArrayLibrary()
