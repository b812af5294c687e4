"""What lcm knows of a device before it measures anything."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceSpec:
    """A datasheet. Rates are dense, with the accumulation that PyTorch uses; None means no such unit."""

    name: str
    """What ``torch.cuda.get_device_name()`` says, or the processor's name."""
    short_name: str
    kind: str
    """Whose dispatch rules apply: "cuda" or "cpu"."""
    memory_bytes: int
    """What the driver offers, which is a little under the nominal size."""
    memory_bandwidth_gb_s: float
    cache_bytes: int
    """The last level: L2 on a GPU."""
    processors: int
    """Streaming multiprocessors, or the threads that torch uses on a CPU."""
    fp32_tflops: float
    tf32_tflops: float | None = None
    fp16_tflops: float | None = None
    bf16_tflops: float | None = None
    fp8_tflops: float | None = None
    int8_tops: float | None = None
    fp64_tflops: float | None = None
    compute_capability: tuple[int, int] | None = None
    power_w: float | None = None
    link_gb_s: float | None = None
    """The bandwidth to another GPU in the same machine, in one direction: NVLink, or else PCIe."""
    aliases: tuple[str, ...] = ()
    local: str | None = None
    """The name to measure it under, such as "cuda:0", if it was asked for by a local name."""
    inline_ecc: bool = False
    """Its memory keeps check bits among the data, as GDDR5 and GDDR6 do with ECC on. That costs bandwidth."""

    def __str__(self) -> str:
        return self.name
