"""What the model says of one graph on one device, before it is turned into a Cost."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lcm.analytic import collectives
from lcm.analytic.queues import stall_ms, step_ms
from lcm.cost import Estimate, Source
from lcm.devices import DeviceSpec
from lcm.graph import Graph
from lcm.graph.kinds import COLLECTIVE_PREFIX

NOTABLE_SHARE = 0.05
"""A doubt is mentioned when it concerns at least this much of the time."""
_BOTH_LOW = 0.7


class Doubt(NamedTuple):
    """Why some nodes' intervals are wider than usual."""

    reason: str
    nodes: np.ndarray


@dataclass(frozen=True)
class Forecast:
    """Arrays have one entry for each node of `graph`. Spreads are as in `calibration`."""

    graph: Graph
    """The graph that was costed: the one given, or its fused form for a compiled step."""
    device_ms: np.ndarray
    """Each op's time on the device in its context, 0 for one that launches nothing."""
    alone_ms: np.ndarray
    """What measuring the op alone would give. `device_ms / alone_ms` is its context correction."""
    idle_ms: np.ndarray
    """What each op takes of a step beyond its kernels' time: gaps, and a clock that sinks under load."""
    host_ms: np.ndarray
    workspace_bytes: np.ndarray
    flops: np.ndarray
    moved_bytes: np.ndarray
    compute_bound: np.ndarray
    op_spread: np.ndarray
    """Of one op's time."""
    workspace_spread: np.ndarray
    step_spread: np.ndarray
    """What each op adds to the step's interval for each unit of its time. Errors are taken to add up."""
    unbacked: np.ndarray
    """True where no data stands behind the op's time, so that it is a formula."""
    measured: np.ndarray
    syncs: Sequence[int] | None
    """The nodes at which the host waits, or None on a CPU, where it waits for every one."""
    context_spread: float
    """The `step_spread` that is left of an op once it has been measured alone."""
    host_spreads: tuple[float, float]
    """Below and above."""
    host_doubt: str | None
    """What to say if the host's time matters."""
    overhead_ms: float
    """What comes on top of both queues, such as the final synchronisation."""
    peak_spread: float
    reserved_spread: float
    doubts: Sequence[Doubt]
    # Only bundles of version 1 have their own of these two.
    stalls: Callable[[float, float], float] = stall_ms
    memory_factor: float = 1.0
    """It multiplies the replayed peaks."""

    def time_ms(self) -> Estimate:
        """The host and the device err independently, so their effects add in quadrature."""
        if not (value := self._step_ms(1, 1)):
            return Estimate.exact(0.0, self._source())
        device = self._device_spread(float(self.device_ms.sum()))

        def bound(sign: int, host: float) -> float:
            moved = self._step_ms(math.exp(sign * host), 1), self._step_ms(1, math.exp(sign * device))
            apart = math.hypot(*(math.log(each / value) for each in moved))
            if sign < 0:  # Where the queues are balanced, the step is shorter only if both are.
                both = self._step_ms(math.exp(-host * _BOTH_LOW), math.exp(-device * _BOTH_LOW))
                apart = max(apart, math.log(value / both))
            return value * math.exp(sign * apart)

        below, above = self.host_spreads
        return Estimate(value, bound(-1, below), bound(1, above), self._source())

    def device_time_ms(self) -> Estimate:
        total = float(self.device_ms.sum())
        return spread_estimate(total, self._device_spread(total), self._source())

    def host_time_ms(self) -> Estimate:
        return self.host_estimate(float(self.host_ms.sum()))

    def host_estimate(self, host_ms: float) -> Estimate:
        below, above = self.host_spreads
        return Estimate(host_ms, host_ms * math.exp(-below), host_ms * math.exp(above), "predicted")

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why the intervals are wider than usual, in plain words. Measuring an op ends its doubts."""
        open_ms = np.where(self.measured, 0, self.device_ms)
        notable_ms = NOTABLE_SHARE * self.device_ms.sum()
        reasons = [reason for reason, nodes in self.doubts if open_ms @ nodes > notable_ms]
        if self.host_doubt and len(self.graph):
            slow_host_ms = self._step_ms(math.exp(self.host_spreads[1]), 1)
            if slow_host_ms > (1 + NOTABLE_SHARE) * self._step_ms(1, 1):
                reasons.append(self.host_doubt)
        return tuple(reasons)

    def with_measured(self, alone: Mapping[int, Estimate]) -> "Forecast":
        """The forecast once these nodes have been timed alone. Each keeps its context correction."""
        nodes = [node for node in alone if self.alone_ms[node] > 0]
        values = np.array([alone[node].value for node in nodes])
        noise = np.array([math.log1p(alone[node].relative_half_width) for node in nodes])
        spread = np.hypot(noise, self.context_spread)

        def updated(column: np.ndarray, new: np.ndarray | bool) -> np.ndarray:
            column = column.copy()
            column[nodes] = new
            return column

        return replace(
            self,
            device_ms=updated(self.device_ms, values * self.device_ms[nodes] / self.alone_ms[nodes]),
            alone_ms=updated(self.alone_ms, values),
            op_spread=updated(self.op_spread, spread),
            step_spread=updated(self.step_spread, spread),
            unbacked=updated(self.unbacked, False),
            measured=updated(self.measured, True),
        )

    def _device_spread(self, total_ms: float) -> float:
        return float(self.device_ms @ self.step_spread) / total_ms if total_ms else 0.0

    def _step_ms(self, host_scale: float, device_scale: float) -> float:
        host_ms, device_ms = self.host_ms * host_scale, (self.device_ms + self.idle_ms) * device_scale
        if self.syncs is None:
            return float(host_ms.sum() + device_ms.sum())
        stalls_ms = self.stalls(host_ms.sum(), device_ms.sum())
        return float(step_ms(host_ms, device_ms, self.syncs) + stalls_ms + self.overhead_ms * device_scale)

    def _source(self) -> Source:
        if self.measured.any():
            return "mixed"
        return "analytic" if self.unbacked.any() and self.unbacked[self.device_ms > 0].all() else "predicted"


def with_collectives(forecast: Forecast, device: DeviceSpec, nodes: Sequence[int] | None = None) -> Forecast:
    """Fill in the collectives, which have a model of their own. `nodes` saves looking for them."""
    graph = forecast.graph
    if nodes is None:
        nodes = [index for index, node in enumerate(graph.nodes) if node.name.startswith(COLLECTIVE_PREFIX)]
    for index in nodes:
        time = collectives.time_of(graph.nodes[index].op, device)
        forecast.device_ms[index] = forecast.alone_ms[index] = time.value
        forecast.op_spread[index] = forecast.step_spread[index] = math.log1p(time.relative_half_width)
        forecast.unbacked[index] = time.source == "analytic"
    return forecast


def spread_estimate(value: float, spread: float, source: Source) -> Estimate:
    return Estimate(value, value * math.exp(-spread), value * math.exp(spread), source)
