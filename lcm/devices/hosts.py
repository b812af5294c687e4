"""The host: the CPU and the software that issue a step's ops."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path

from lcm.devices.spec import DeviceSpec
from lcm.errors import LcmError, unknown
from lcm.files import read_json


@dataclass(frozen=True)
class Host:
    """Two probes say how fast it is. The model scales the host time of each op by them."""

    name: str
    python_ns: float
    """For one turn of ``sum(abs(i) for i in range(n))``."""
    launch_us: float | None = None
    """To issue ``x.add_(1)`` to a GPU. None if there was no GPU to probe."""
    measured: bool = True
    """False if it stands for a class of machines, which differ among themselves."""


HostLike = str | PathLike[str] | Host

SERVER = Host("server", 47.3, 8.6, measured=False)
"""A typical rented server: the virtual machine with 16 Xeon cores that issued the runs in data/runs."""

_LOCAL = "local"
_SANE = {"python_ns": (1, 10_000), "launch_us": (0.1, 1_000)}
_PYTHON_TURNS, _LAUNCHES, _PROBE_S = 5000, 100, 0.3
_MAX_BYTES = 2**20


def resolve_host(host: HostLike | None, device: DeviceSpec) -> Host:
    """Without `host`, a local GPU has this machine for its host, and any other GPU a typical server."""
    if isinstance(host, Host):
        return host
    if host is None:
        return local_host(device) if device.local and device.kind != "cpu" else SERVER
    if not isinstance(host, str | PathLike):
        raise LcmError(f"host must be a name or the file that `lcm doctor --json` wrote, not {host!r:.60}.")
    name, path = str(host).strip().lower(), Path(host).expanduser()
    if name in (SERVER.name, "default"):
        return SERVER
    if name == _LOCAL:
        return local_host(device)
    if path.suffix or path.exists():
        return read_host_file(path)
    raise unknown("host", str(host), [SERVER.name, _LOCAL], "The output of `lcm doctor --json` works too.")


def read_host_file(path: Path) -> Host:
    document = read_json(path, "host file", _MAX_BYTES)
    fields = document.get("host") if isinstance(document, dict) else None
    if not isinstance(fields, dict) or fields.get("python_ns") is None:
        raise LcmError(f"{path} describes no host. On that machine, run `lcm doctor --json > host.json`.")
    numbers = {name: fields[name] for name in _SANE if fields.get(name) is not None}
    for name, value in numbers.items():
        least, most = _SANE[name]
        if type(value) not in (int, float) or not least <= value <= most:
            raise LcmError(f"In {path}, {name} must be a number from {least} to {most}, not {value!r:.40}.")
    return Host(path.stem, **numbers)


def local_host(device: DeviceSpec) -> Host:
    """This machine, probed once in a process. Launches are timed only if `device` is one of its GPUs."""
    return _probed(device.local if device.local and device.local.startswith("cuda") else None)


@cache
def _probed(gpu: str | None) -> Host:
    python_ns = _median_s(lambda: sum(abs(i) for i in range(_PYTHON_TURNS))) / _PYTHON_TURNS * 1e9
    return Host(_LOCAL, round(python_ns, 2), round(_launch_us(gpu), 3) if gpu else None)


def _launch_us(gpu: str) -> float:
    import torch

    with torch.inference_mode(False):
        tiny = torch.zeros(8, device=gpu)
        seconds = _median_s(
            lambda: [tiny.add_(1) for _ in range(_LAUNCHES)], lambda: torch.cuda.synchronize(gpu)
        )
    return seconds / _LAUNCHES * 1e6


def _median_s(work: Callable[[], object], settle: Callable[[], object] = tuple) -> float:
    times: list[float] = []
    while len(times) < 5 or math.fsum(times) < _PROBE_S:
        settle()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
