"""What physics and experience say of an op before any learning. The network corrects these."""

from typing import NamedTuple

import numpy as np

from lcm.model.features import LAUNCH_MS, Columns, padding
from lcm.model.rates import rates_of
from lcm.model.setting import Setting

SYNC_MS = {"cuda": 0.012, "cpu": 0.0}
"""From a step's last kernel until the host knows that it has ended."""
TRANSFER_BYTES_PER_MS = 10e6  # pageable memory over PCIe

LATENCY_MS = 0.0003  # of a read from DRAM


class Terms(NamedTuple):
    """The resources that an op takes, in ms."""

    compute: np.ndarray
    memory: np.ndarray
    cache: np.ndarray
    lanes: np.ndarray
    extra: np.ndarray
    launch: np.ndarray


def term_bounds(c: Columns, precisions: np.ndarray, setting: Setting) -> tuple[np.ndarray, np.ndarray]:
    """(ops, terms) twice: the least that each term can be, and what it is expected to be."""
    device, rates = setting.device, rates_of(setting.device)
    plain = precisions == "fp32"
    # Boost clocks pass the datasheet's. Winograd and FFT convolutions skip most of the multiplies.
    least_compute = np.where((c.is_convolution > 0) & (c.window > 1) & plain, 0.2, 0.8)
    least_memory = np.where(c.is_fused > 0, 0.6, 0.9)
    compute_ms, latency_ms, lane_ms = 1.2 * c.compute_ms, np.zeros_like(c.m), c.lane_ms
    if device.kind == "cpu":  # its rates come from a short probe, and are no hard limit
        least_compute, least_memory = least_compute / 4, least_memory / 4
    else:
        old = ~plain & ((c.is_old_attention > 0) | ((c.alignment_bytes < 16) & (c.is_convolution == 0)))
        old_ms = 1.2 * c.matrix_flops * c.item_bytes / 2 / rates.old_matrix_flops
        compute_ms = np.maximum(compute_ms, old * old_ms) * _waste(c)
        if (device.compute_capability or (0, 0)) > (8, 0):  # half of the fp32 lanes also do the integer work
            compute_ms *= np.where(plain, 1.15, 1)
        latency_ms = c.serial_reads * LATENCY_MS
        # torch's own depthwise kernel finds, checks and loads both operands anew for each multiply.
        lane_ms = lane_ms * np.where(c.is_native_depthwise > 0, 10, 1)
    transfer_ms = c.transfer_bytes / TRANSFER_BYTES_PER_MS
    launch_ms = c.launches * LAUNCH_MS
    least = Terms(
        compute=c.compute_ms * rates.clock_share * least_compute,
        memory=c.memory_ms * least_memory,
        cache=c.memory_ms * least_memory / 5,
        lanes=np.zeros_like(c.m),
        extra=transfer_ms + latency_ms / 2,
        launch=launch_ms / 4,
    )
    expected = Terms(
        compute=compute_ms,
        memory=c.memory_ms * 1.15,
        cache=c.memory_ms * 0.45,
        lanes=lane_ms,
        extra=c.extra_ms + transfer_ms + latency_ms,
        launch=launch_ms,
    )
    return np.array(least, "f4").T, np.array(expected, "f4").T


def formula_ms(roofline_ms: np.ndarray) -> np.ndarray:
    """The time of a kernel of which nothing is known but its work: a launch, and two thirds of the peak."""
    return LAUNCH_MS + 1.5 * roofline_ms


def _waste(c: Columns) -> np.ndarray:
    """What whole tiles and a half-empty last wave add. A deep product is split, and so fills the device."""
    attention = c.is_attention > 0
    inner = np.where(c.is_dgrad > 0, c.n, np.where(c.is_wgrad > 0, c.depth, c.in_channels))
    padded = padding(c.height, np.where(attention, 64, 32)) * padding(inner, np.where(attention, 32, 8))
    padded *= np.where(attention, padding(c.depth, 64), padding(c.breadth, 32))
    splits = np.where(attention, 1, np.maximum(c.depth / 2048, 1))
    fill = np.where(c.waves[:, 0] < 1, np.minimum(c.waves[:, 0] * splits, 1), c.wave_fill[:, 0])
    return (padded / np.sqrt(fill)).clip(1, 32)
