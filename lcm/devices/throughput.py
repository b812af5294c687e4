"""A GPU's rates from its architecture and its product line, for a card whose datasheet lcm lacks."""

import re

_RATES = (
    "fp32_tflops",
    "tf32_tflops",
    "fp16_tflops",
    "bf16_tflops",
    "fp8_tflops",
    "int8_tops",
    "fp64_tflops",
)

# One SM's dense operations in a clock, in the order of _RATES, from NVIDIA's architecture whitepapers and the
# CUDA programming guide. A row holds from its compute capability on. Hopper's tensor cores are rated at a
# clock 8% under the one that the driver reports, and those of the B200 and B300 at 6% under.
_PER_CLOCK = {
    (0, 0): (256, 0, 0, 0, 0, 0, 8),
    (6, 0): (128, 0, 0, 0, 0, 0, 64),
    (6, 1): (256, 0, 0, 0, 0, 1024, 8),
    (7, 0): (128, 0, 1024, 0, 0, 512, 64),
    (7, 2): (128, 0, 1024, 0, 0, 2048, 4),
    (8, 0): (128, 1024, 2048, 2048, 0, 4096, 128),
    (8, 6): (256, 512, 1024, 1024, 0, 2048, 4),
    (8, 7): (256, 1024, 2048, 2048, 0, 4096, 4),
    (8, 9): (256, 512, 1024, 1024, 2048, 2048, 4),
    (9, 0): (256, 1890, 3780, 3780, 7560, 7560, 256),
    (10, 0): (256, 3850, 7700, 7700, 15400, 15400, 128),
    (10, 3): (256, 3850, 7700, 7700, 15400, 512, 4),
    (11, 0): (256, 4096, 8192, 8192, 16384, 16384, 4),
    (12, 0): (256, 512, 1024, 1024, 2048, 2048, 4),
}
# Cards of one architecture differ by up to eight times, and only their names tell. The first match holds, and
# gives the share that is left of each rate.
_CUT_DOWN = {
    r"\b(GTX ?16\d\d|MX ?[45]50|T[456]\d0|T1[02]00|T2000)\b": (1, 0, 0, 0, 0, 1 / 4, 1),  # No tensor cores.
    r"GeForce.*RTX": (1, 1 / 2, 1 / 2, 1 / 2, 1 / 2, 1, 1),  # With fp32 accumulation.
    r"\b(A10G|L40|L20)\b": (1, 1 / 2, 1 / 2, 1 / 2, 1 / 2, 1 / 2, 1),
    r"\bH20\b": (1, 1 / 4, 1 / 4, 1 / 4, 1 / 4, 1 / 4, 1 / 40),
    r"\bH800\b": (1, 1, 1, 1, 1, 1, 1 / 64),
}


def rates_at(clock_ghz: float, name: str, capability: tuple[int, int], processors: int) -> dict[str, float]:
    """The rates that the card has, by their names in a `DeviceSpec`."""
    whole = _PER_CLOCK[max(first for first in _PER_CLOCK if first <= capability)]
    shares = next((cut for line, cut in _CUT_DOWN.items() if re.search(line, name)), (1,) * len(_RATES))
    return {
        rate: count * share * processors * clock_ghz / 1e3
        for rate, count, share in zip(_RATES, whole, shares, strict=True)
        if count * share
    }
