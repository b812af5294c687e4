"""PyTorch's CUDA caching allocator, with the default sizes in c10/core/AllocatorConfig.h."""

from bisect import bisect_left, insort

MIB = 2**20
BLOCK_BYTES = 512
"""Every request is rounded up to a multiple of this."""
SMALL_BYTES = MIB
"""The largest request that the small pool serves."""

_SMALL_SEGMENT = 2 * MIB
_SHARED_SEGMENT = 20 * MIB
_OWN_SEGMENT_FROM = 10 * MIB
_OWN_SEGMENT_STEP = 2 * MIB

_ADDRESS_BITS = 80
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1


def round_up(size: int, step: int = BLOCK_BYTES) -> int:
    return -(-size // step) * step


def segment_bytes(size: int) -> int:
    """What is taken from the driver for a request that no cached block can serve."""
    if size <= SMALL_BYTES:
        return _SMALL_SEGMENT
    return _SHARED_SEGMENT if size < _OWN_SEGMENT_FROM else round_up(size, _OWN_SEGMENT_STEP)


class BlockPool:
    """The small or the large blocks of one stream. Segments are kept until `empty_cache`."""

    __slots__ = (
        "_free",
        "_least_remainder",
        "_segments",
        "_size_from",
        "_start_before",
        "_top",
        "reserved_bytes",
    )

    def __init__(self, small: bool) -> None:
        self.reserved_bytes = 0
        self._least_remainder = BLOCK_BYTES if small else SMALL_BYTES + 1
        self._top = 0
        self._segments: dict[int, int] = {}
        # A free block is one integer, size above address, so that the best fit is a bisection.
        self._free: list[int] = []
        self._size_from: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def allocate(self, size: int) -> tuple[int, int]:
        """The address and size of a block for a rounded request. One not worth splitting is larger."""
        free = self._free
        best = bisect_left(free, size << _ADDRESS_BITS)
        if best < len(free):
            start = free.pop(best) & _ADDRESS_MASK
            found = self._size_from.pop(start)
            del self._start_before[start + found]
        else:
            start, found = self._top, segment_bytes(size)
            self.reserved_bytes += found
            self._segments[start] = found
            self._top += found + BLOCK_BYTES  # The gap keeps blocks of two segments from merging.
        remainder = found - size
        if remainder < self._least_remainder:
            return start, found
        rest = start + size
        insort(free, remainder << _ADDRESS_BITS | rest)
        self._size_from[rest] = remainder
        self._start_before[start + found] = rest
        return start, size

    def has_room(self, size: int) -> bool:
        """Whether a cached block can serve a rounded request."""
        return bool(self._free) and self._free[-1] >> _ADDRESS_BITS >= size

    def empty_cache(self) -> None:
        """Give the driver back each segment of which no block is in use."""
        for start, size in list(self._segments.items()):
            if self._size_from.get(start) == size:
                del self._free[bisect_left(self._free, size << _ADDRESS_BITS | start)]
                del self._segments[start], self._size_from[start], self._start_before[start + size]
                self.reserved_bytes -= size

    def release(self, start: int, size: int) -> None:
        """Take a block back, and merge it with its free neighbours."""
        free = self._free
        end = start + size
        if following := self._size_from.pop(end, 0):
            del free[bisect_left(free, following << _ADDRESS_BITS | end)]
            end += following
        if (preceding := self._start_before.pop(start, None)) is not None:
            del free[bisect_left(free, (start - preceding) << _ADDRESS_BITS | preceding)]
            start = preceding
        insort(free, (end - start) << _ADDRESS_BITS | start)
        self._size_from[start] = end - start
        self._start_before[end] = start
