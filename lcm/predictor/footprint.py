"""A forecast's memory: the replayed peaks with their intervals, and whether they fit."""

import math
from typing import NamedTuple

import numpy as np

from lcm.analytic.memory import context_bytes, least_bytes, live_bytes, replay
from lcm.cost import Estimate
from lcm.cost.cost import headroom
from lcm.devices import DeviceSpec
from lcm.model.forecast import Forecast
from lcm.units import size

GUESS_FACTOR = 2.0
"""How far off the work of a graph may be if the tracer had to guess at it. No data can calibrate this."""


class Footprint(NamedTuple):
    peak_bytes: Estimate
    reserved_bytes: Estimate
    headroom_bytes: Estimate


def footprint(forecast: Forecast, device: DeviceSpec, capacity_bytes: float) -> Footprint:
    graph, storages = forecast.graph, forecast.graph.storages
    replayed = replay(graph, device, forecast.workspace_bytes)
    # Weights, inputs and optimizer state are known to the byte, so no bound goes below them.
    held = int(storages.size_bytes[(storages.allocated_at < 0) & ~storages.host].sum())
    less, more = _workspace_error(forecast, replayed.peak_bytes) if device.kind == "cuda" else (0, 0)

    def estimate(replayed_bytes: int, spread: float) -> tuple[int, int, int]:
        value = max(replayed_bytes * forecast.memory_factor, held)
        below, above = (
            math.hypot(value * -math.expm1(-spread), less),
            math.hypot(value * math.expm1(spread), more),
        )
        low, high = max(value - below, held), value + above
        if graph.guessed:
            low, high = held + (low - held) / GUESS_FACTOR, high + (value - held) * (GUESS_FACTOR - 1)
        return round(value), round(low), round(high)

    peak = estimate(replayed.peak_bytes, forecast.peak_spread)
    # A CPU has no caching allocator: it reserves what it allocates.
    cached = estimate(replayed.reserved_bytes, forecast.reserved_spread) if device.kind == "cuda" else peak
    value, low, high = map(max, peak, cached)
    needed = reserved = Estimate(value, low, high, "predicted")
    context = context_bytes(device)
    if device.kind == "cuda" and high + context > capacity_bytes:  # Then the allocator's cache gives way.
        least = estimate(least_bytes(graph, device, forecast.workspace_bytes), forecast.reserved_spread)
        value, low, high = map(max, peak, least)
        needed = Estimate(value, low, high, "predicted")
    return Footprint(Estimate(*peak, "predicted"), reserved, headroom(capacity_bytes, context, needed))


def _workspace_error(forecast: Forecast, peak_bytes: int) -> tuple[float, float]:
    """How far the peak falls and rises with the workspaces at their bounds. Most peaks that calibrate the
    intervals hold almost none, where a half-precision convolution's can be a third of the peak."""
    workspace = forecast.workspace_bytes
    if workspace.max(initial=0) <= peak_bytes / 200:
        return 0, 0
    bounds = workspace * np.exp(np.outer([-1, 0, 1], forecast.workspace_spread))
    low, value, high = (live_bytes(forecast.graph) + bounds).max(1)
    return float(value - low), float(high - value)


def fit_reasons(memory: Footprint, device: DeviceSpec, capacity_bytes: float) -> list[str]:
    """What to say of a step that does not fit with room to spare."""
    peak, reserved, left = memory
    context = context_bytes(device)
    if left.low >= 0:
        tight = reserved.value + context > capacity_bytes
        return ["It fits only as the allocator gives its cache back, which may slow the step."] * tight
    needed = headroom(capacity_bytes, context, left)  # What the headroom leaves of the memory.
    needs = f"it needs {size(needed)}" + (f" and {size(context)} for the CUDA context" if context else "")
    verdict = "It does not fit" if left.high < 0 else "Whether it fits is too close to call"
    reasons = [f"{verdict}: {needs}, of {size(capacity_bytes)}."]
    if left.value < 0 and peak.high + context <= capacity_bytes:
        reasons.append(
            "The tensors alone would fit, and the rest is gaps between them. It may run with "
            "PYTORCH_ALLOC_CONF=expandable_segments:True."
        )
    return reasons
