"""The spec of a CUDA GPU in this machine, from what its driver reports. No kernel is run."""

import warnings
from dataclasses import replace
from typing import Any

from lcm.devices.catalogue import catalogue, find
from lcm.devices.spec import DeviceSpec
from lcm.errors import LcmError

_UNIT_RATES = ("tf32_tflops", "fp16_tflops", "bf16_tflops", "fp8_tflops", "int8_tops", "fp64_tflops")


def cuda_spec(index: int | None) -> DeviceSpec:
    import torch  # Only here, so that looking up a GPU by name stays quick.

    with warnings.catch_warnings(action="ignore"):  # A missing driver warns, and the error below says it.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        cause = "torch finds no GPU" if torch.backends.cuda.is_built() else "this torch is built without CUDA"
        raise LcmError(
            f"CUDA is not available here: {cause}. Use 'cpu', or predict for a named GPU such as 'h100'."
        )
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if index >= count:
        raise LcmError(
            f"There is no cuda:{index}. This machine has cuda:0{f' to cuda:{count - 1}' * (count > 1)}."
        )
    return replace(spec_from(torch.cuda.get_device_properties(index)), local=f"cuda:{index}")


def spec_from(properties: Any) -> DeviceSpec:
    """The catalogue's entry with the card's real memory, or else a datasheet made from its clocks."""
    processors = properties.multi_processor_count
    known = find(properties.name)
    if known and known.processors == processors:
        return replace(known, memory_bytes=properties.total_memory)

    capability = (properties.major, properties.minor)
    geforce = "GeForce" in properties.name  # Their tensor cores run at half rate with fp32 accumulation.

    def distance(spec: DeviceSpec) -> tuple[float, ...]:
        major, minor = spec.compute_capability or (0, 0)
        other_brand = ("GeForce" in spec.name) != geforce
        return (
            abs(major - capability[0]),
            abs(minor - capability[1]),
            other_brand,
            abs(spec.processors - processors),
        )

    def reported(name: str) -> int:
        return getattr(properties, name, 0)  # Not every build of torch has the clocks.

    nearest = min(catalogue(), key=distance)
    # The lanes are those of the arithmetic throughput table in the CUDA programming guide. Clocks are in kHz.
    lanes = 64 if capability in ((6, 0), (8, 0)) or capability[0] == 7 else 128
    fp32_tflops = processors * lanes * 2 * reported("clock_rate") / 1e9
    fp32_tflops = fp32_tflops or nearest.fp32_tflops * processors / nearest.processors
    bandwidth_gb_s = 2 * reported("memory_clock_rate") * reported("memory_bus_width") / 8 / 1e6
    rates = {name: getattr(nearest, name) for name in _UNIT_RATES}
    return DeviceSpec(
        name=f"{properties.name} ({processors} SMs)" if known else properties.name,
        short_name="cuda",
        kind="cuda",
        memory_bytes=properties.total_memory,
        memory_bandwidth_gb_s=bandwidth_gb_s or nearest.memory_bandwidth_gb_s,
        cache_bytes=properties.L2_cache_size,
        processors=processors,
        fp32_tflops=fp32_tflops,
        compute_capability=capability,
        **{name: rate and rate * fp32_tflops / nearest.fp32_tflops for name, rate in rates.items()},
    )
