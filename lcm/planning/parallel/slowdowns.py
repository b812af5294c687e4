"""What slows a GPU in a cluster. benchmarks/clusters.py fits these constants to llm-foundry's runs."""

from typing import NamedTuple

import numpy as np

from lcm.analytic.collectives import NVLINK_FROM_GB_S, Network
from lcm.devices import DeviceSpec
from lcm.planning.parallel.layers import Layers

_HALF = ("float16", "bfloat16")


class Slowdowns(NamedTuple):
    contention: float
    """The share of a collective's time that the computation beside it loses, in processors and bandwidth."""
    throttling: float
    """How much longer half-precision products take on the slowest of a server's H100s, in a long run at their
    power limit. Those runs' older libraries may be part of the cause."""
    old_attention: float
    """How much longer attention took in 2023. It only raises the upper bound."""


FITTED = Slowdowns(contention=0.27, throttling=0.25, old_attention=0.52)


def throttled_nodes(layers: Layers, device: DeviceSpec, network: Network) -> np.ndarray:
    """The A100's runs show no throttling, and there are none of PCIe cards or of links that the user sets."""
    is_server = network.within_gb_s is None and (device.link_gb_s or 0) >= NVLINK_FROM_GB_S
    throttles = is_server and (device.compute_capability or (0, 0)) >= (9, 0) and layers.cost.bound != "host"
    return np.array(
        [throttles and op.dtype in _HALF and op.kind in ("matmul", "attention") for op in layers.cost.ops]
    )


def attention_ms(layers: Layers) -> float:
    """The time of attention in one microbatch."""
    is_attention = np.array([op.kind == "attention" for op in layers.cost.ops])
    return float(layers.elapsed_ms[is_attention].sum())
