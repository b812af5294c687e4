"""This machine's memory, and the refusal of work that cannot fit in it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lcm.errors import LcmError


def total_memory_bytes() -> int:
    return min(psutil.virtual_memory().total, _container_limit_bytes())


def free_memory_bytes() -> int:
    return min(
        psutil.virtual_memory().available, _container_limit_bytes() - psutil.Process().memory_info().rss
    )


def room_bytes() -> int:
    """The most that this process could still take, if others gave way. It heeds `ulimit`."""
    process = psutil.Process()
    used = process.memory_info()
    rooms = [total_memory_bytes() - used.rss]
    if psutil.LINUX:
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(limit - taken)
    return max(min(rooms), 0)


@contextmanager
def needing(need_bytes: float, subject: str, remedy: str = "Use a machine with more.") -> Iterator[None]:
    """Refuse a block whose need is known to be too large, since the system may kill it without a word."""
    if need_bytes > 2**26 and need_bytes > (room := room_bytes()):
        raise LcmError(
            f"{subject} needs about {need_bytes / 2**30:,.1f} GiB of memory, "
            f"and {room / 2**30:,.1f} GiB is left. {remedy}"
        )
    try:
        yield
    except MemoryError:
        raise LcmError(f"{subject} needs more memory than is left. {remedy}") from None


def _container_limit_bytes() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/sys/fs/cgroup/memory.max").read_bytes())
    return 2**63
