"""A step as two queues: the host issues ops, the device runs them, and a sync joins the two."""

from collections.abc import Sequence

import numpy as np


def step_ms(host_ms: np.ndarray, device_ms: np.ndarray, syncs: Sequence[int] = ()) -> float:
    """The largest of (host time up to an op + device time from it on), for each stretch between syncs."""
    if not len(device_ms):
        return 0.0
    # How far the host's clock is ahead of the device's work as each op is issued.
    lead = (host_ms - device_ms).cumsum() + device_ms
    if not len(syncs):
        return float(device_ms.sum() + lead.max())
    starts = [0, *(index + 1 for index in syncs if index + 1 < len(lead))]
    before = np.concatenate([[0.0], (lead - device_ms)[np.array(starts[1:], dtype=int) - 1]])
    return float(device_ms.sum() + (np.maximum.reduceat(lead, starts) - before).sum())


def stall_ms(host_ms: float, device_ms: float) -> float:
    """What an unsteady host adds to a step with these totals. It is a rounded fit to the H100's runs.

    Each queue stalls the other only if their paces are close: at equal paces they take turns.
    """
    shorter_ms, longer_ms = sorted((host_ms, device_ms))
    return 0.08 * longer_ms * (shorter_ms / longer_ms) ** 4 if longer_ms else 0.0
