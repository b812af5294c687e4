"""What the operating system tells of this machine: its processor and its load."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def waited_ms() -> float:
    """How long this process's threads have been ready to run without a core. Only Linux tells."""
    total_ns = 0
    with suppress(OSError):
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError, LookupError, ValueError):
                total_ns += int((task / "schedstat").read_bytes().split()[1])
    return total_ns / 1e6


@cache
def is_virtual() -> bool:
    return " hypervisor" in _text("/proc/cpuinfo")


def processor_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", _text("/proc/cpuinfo"), re.MULTILINE))
    name = " ".join((fields.get("model name") or platform.processor() or platform.machine() or "CPU").split())
    if "cpu family" in fields and not re.search(r"\d{3}", name):  # Virtual machines hide the model's number.
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name


def last_level_cache_bytes() -> int:
    sizes = [_text(path).strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) * 2**10 for size in sizes if size.endswith("K")), default=2**24)


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
