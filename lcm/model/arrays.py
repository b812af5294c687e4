"""What the network needs of an array library beyond the names that NumPy and torch share."""

from typing import Any

import numpy as np

Array = Any
"""A NumPy array or a torch tensor."""

_SITES_IN_CACHE = 128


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

    def sum_messages(
        self, senders: Array, sites: Array, sources: Array, edges: Array, weight: Array
    ) -> Array:
        """At each site, the sum over its edges of silu(sender + site + edge @ weight).

        `sources` is (slots, sites): the row of `senders` that each edge comes from, or -1 for no edge.
        """
        silent = np.full((len(senders), 1, senders.shape[2]), -1e9, senders.dtype)  # Its silu is 0.
        senders, sums = np.concatenate([senders, silent], 1), np.empty_like(sites)
        for start in range(0, sites.shape[1], _SITES_IN_CACHE):
            some = slice(start, start + _SITES_IN_CACHE)
            sent = senders.take(sources[:, some], 1)
            sent += sites[:, None, some]
            sent += edges[:, some] @ weight[:, None]
            self.silu(sent).sum(1, out=sums[:, some])
        return sums


NUMPY = ArrayLibrary()
