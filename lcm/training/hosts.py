"""Fitting the host model's prices to steps that waited for their host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from lcm.analytic.queues import Syncs, step_ms
from lcm.model.host import HostModel, slowness
from lcm.training.examples import Examples

_MOST_BUSY = 0.92
"""A step whose kernels fill more of it says nothing of the host."""
_PULL_TO_START = 0.1
_IDLE_SHARE = 0.03


class Wait(NamedTuple):
    """A step with its kernels' measured times, so that the host alone is left to explain its length."""

    label: int
    counts: np.ndarray
    """(nodes, prices), scaled to the step's own host."""
    device_ms: np.ndarray
    syncs: Syncs
    time_ms: float

    def error(self, prices_us: np.ndarray) -> float:
        host_ms = self.counts @ (prices_us / 1000)
        return float(np.log(step_ms(host_ms, self.device_ms, self.syncs) / self.time_ms))


def waits_of(examples: Examples, chosen: np.ndarray) -> list[Wait]:
    graphs, waits = examples.batch.graphs, []
    for index in np.flatnonzero(chosen & (graphs["kernels_ms"] < _MOST_BUSY * graphs["time_ms"])).tolist():
        label, outline = examples.labels[index], examples.outlines[index]
        if outline and label.host and label.op_times_ms and not (label.is_sweep or label.step.compile):
            counts = outline.host_work.counts() * slowness(label.host)
            device_ms = np.array([label.op_times_ms.get(node, 0.0) for node in range(len(counts))])
            device_ms *= (1 + _IDLE_SHARE) * graphs["kernels_ms"][index] / device_ms.sum()
            waits.append(Wait(index, counts, device_ms, outline.host_work.syncs, graphs["time_ms"][index]))
    return waits


def fit_prices(waits: Sequence[Wait], start: HostModel) -> tuple[float, ...]:
    """All prices may move together at no cost. Each is pulled towards its place among those of `start`."""
    if not waits:
        return start.prices_us

    def prices(logs: np.ndarray) -> np.ndarray:
        return np.array(start.prices_us) * np.exp(logs[1:] + logs[0])

    def residuals(logs: np.ndarray) -> np.ndarray:
        prices_us = prices(logs)
        return np.array([*(wait.error(prices_us) for wait in waits), *_PULL_TO_START * logs[1:]])

    logs = least_squares(
        residuals, np.zeros(1 + len(start.prices_us)), loss="soft_l1", f_scale=0.1, max_nfev=10
    ).x
    return tuple(round(price, 3) for price in prices(logs).tolist())
