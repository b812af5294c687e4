"""A step as two queues: the host issues ops, the device runs them, and a sync joins the two.

The ops lie along the last dimension of the arrays, so one call can work out several steps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Syncs = Sequence[int] | np.ndarray


def queues_ms(host_ms: np.ndarray, device_ms: np.ndarray, syncs: Syncs = ()) -> Any:
    """The largest of (host time up to an op + device time from it on), for each stretch between syncs."""
    # How far the host's clock is ahead of the device's work as each op is issued.
    lead = (host_ms - device_ms).cumsum(-1) + device_ms
    if not len(syncs):
        return device_ms.sum(-1) + lead.max(-1, initial=0)
    ends = [index for index in syncs if index + 1 < lead.shape[-1]]
    leads = np.maximum.reduceat(lead, [0, *(index + 1 for index in ends)], -1)
    return device_ms.sum(-1) + leads.sum(-1) - (lead - device_ms)[..., ends].sum(-1)


def stall_ms(host_ms: np.ndarray, device_ms: np.ndarray) -> np.ndarray:
    """What an unsteady host adds to a step with these totals. It is a rounded fit to the H100's runs.

    Each queue stalls the other only if their paces are close: at equal paces they take turns.
    """
    longer_ms = np.maximum(host_ms, device_ms)
    return 0.08 * longer_ms * (np.minimum(host_ms, device_ms) / (longer_ms + 1e-30)) ** 4


Stalls = Callable[[np.ndarray, np.ndarray], np.ndarray]


def step_ms(host_ms: np.ndarray, device_ms: np.ndarray, syncs: Syncs, stalls: Stalls = stall_ms) -> Any:
    """A step on a GPU: its two queues, and the time for which they stall each other."""
    return queues_ms(host_ms, device_ms, syncs) + stalls(host_ms.sum(-1), device_ms.sum(-1))
