"""The spec of this machine's CPU. It has no datasheet, so a short probe measures its rates.

The functions import torch themselves, so that looking up a GPU by name does not.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path

from lcm.devices.machine import last_level_cache_bytes, processor_name, waited_ms
from lcm.devices.spec import DeviceSpec
from lcm.errors import LcmError
from lcm.files import cache_dir, read_json, write_atomically
from lcm.ram import total_memory_bytes

VERSION = 1

_RATES = ("fp32_tflops", "bf16_tflops", "memory_bandwidth_gb_s")
_TRIAL_S = 0.001
"""Shorter than a scheduler's time slice, so that some trials run undisturbed even on a busy machine."""
_PROBE_S = 0.1
_ATTEMPTS = 3
_SCALING = (0.8, 0.8, 0.5)
"""How each rate is taken to grow, as a power of the threads."""


def cpu_spec() -> DeviceSpec:
    """The spec for the number of threads that torch is set to use now."""
    import torch

    return _spec(torch.get_num_threads())


@cache
def _spec(threads: int) -> DeviceSpec:
    name, cache_bytes = processor_name(), last_level_cache_bytes()
    machine = hashlib.blake2b(f"{name} {cache_bytes} {threads}".encode(), digest_size=6).hexdigest()
    path = cache_dir() / f"cpu-{machine}.json"
    rates = _saved_rates(path)
    if rates is None:
        # A new thread is free of the caller's autocast, default device and dispatch modes.
        with ThreadPoolExecutor(1) as pool:
            rates, undisturbed = pool.submit(_probe, threads, cache_bytes).result()
        if undisturbed:
            with suppress(LcmError):  # A read-only home costs one probe a process.
                write_atomically(path, json.dumps({"version": VERSION, **rates}))
    return DeviceSpec(
        name=name,
        short_name="cpu",
        kind="cpu",
        memory_bytes=total_memory_bytes(),
        memory_bandwidth_gb_s=rates["memory_bandwidth_gb_s"],
        cache_bytes=cache_bytes,
        processors=threads,
        fp32_tflops=rates["fp32_tflops"],
        bf16_tflops=rates["bf16_tflops"],
        local="cpu",
    )


def _saved_rates(path: Path) -> dict[str, float] | None:
    with suppress(LcmError, LookupError, TypeError, ValueError):
        saved = read_json(path, "probe", 2**16)
        rates = {name: float(saved[name]) for name in _RATES}
        if saved["version"] == VERSION and all(0 < rate < math.inf for rate in rates.values()):
            return rates
    return None


def _probe(threads: int, cache_bytes: int) -> tuple[dict[str, float], bool]:
    """The rates, and whether they are worth keeping.

    Threads that share a core wait a time slice for each other at every op, and seem twenty times slower than
    one. New threads often do at first. So one thread is timed too, and is scaled up if they never settle.
    """
    import torch

    if threads == 1:
        return _rates(1, cache_bytes)[0], True
    torch.set_num_threads(1)
    try:
        single, _ = _rates(1, cache_bytes)
    finally:
        torch.set_num_threads(threads)
    for _ in range(_ATTEMPTS):
        rates, undisturbed = _rates(threads, cache_bytes)
        if undisturbed and all(rates[name] > 0.8 * single[name] for name in _RATES):
            return rates, True
    scaled = (_rounded(single[name] * threads**power) for name, power in zip(_RATES, _SCALING, strict=True))
    return dict(zip(_RATES, scaled, strict=True)), False


def _rates(threads: int, cache_bytes: int) -> tuple[dict[str, float], bool]:
    trials = [
        _matmul("float32"),
        _matmul("bfloat16"),
        _stream(max(min(4 * cache_bytes, 2**29), 2**26), threads),
    ]
    fastest = [_fastest(trial) for _, trial in trials]
    rates = [_rounded(amount / seconds) for (amount, _), (seconds, _) in zip(trials, fastest, strict=True)]
    return dict(zip(_RATES, rates, strict=True)), all(undisturbed for _, undisturbed in fastest)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def _matmul(dtype: str) -> tuple[float, Callable[[], object]]:
    """A product that takes about one trial's time, and its TFLOP."""
    import torch

    for size in (96, 192, 384, 512, 768, 1024, 1536, 2048, 3072):
        matrix = (
            torch.linspace(-1, 1, size * size, dtype=torch.float32).view(size, size).to(getattr(torch, dtype))
        )
        trial = lambda matrix=matrix: matrix @ matrix  # noqa: E731
        if min(_seconds(trial) for _ in range(5)) > _TRIAL_S / 2:
            break
    return 2 * size**3 / 1e12, trial


def _stream(buffer_bytes: int, threads: int) -> tuple[float, Callable[[], object]]:
    """An update of the next part of a buffer that no cache holds, and the GB that it moves."""
    import torch

    part_bytes = min(2**22 * threads, buffer_bytes // 4)
    parts = cycle(torch.ones(buffer_bytes // part_bytes, part_bytes // 4, dtype=torch.float32).unbind())
    return 2 * part_bytes / 1e9, lambda: next(parts).neg_()


def _fastest(trial: Callable[[], object]) -> tuple[float, bool]:
    """The best time, and whether no thread waited for a core during that trial."""
    results: list[tuple[float, bool]] = []
    end = time.perf_counter() + _PROBE_S
    while len(results) < 5 or time.perf_counter() < end:
        before_ms = waited_ms()
        seconds = _seconds(trial)
        results.append((seconds, (waited_ms() - before_ms) / 1e3 < 0.2 * seconds))
    return min(results)


def _seconds(trial: Callable[[], object]) -> float:
    start = time.perf_counter()
    trial()
    return time.perf_counter() - start
