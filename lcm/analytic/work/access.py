"""How a kernel walks through memory. Strides decide this, and it can cost more than the bytes do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from lcm.graph import TensorSpec


@dataclass(frozen=True, slots=True)
class Access:
    """Threads walk the output in memory order. Shares are of the operands that they read."""

    dims: int = 1
    """What is left after merging the dimensions that all operands walk alike. Each costs a division."""
    run: int = 2**20
    """The length of the innermost of those."""
    broadcast: float = 0.0
    transposed: float = 0.0
    """Operands whose neighbouring threads read far apart."""
    jump_bytes: int = 0
    """How far apart."""
    revisit: int = 0
    """How many threads later the next element of such an operand is read."""
    mixed: bool = False
    """The operands' dtypes differ, which takes a slower, casting kernel."""

    @property
    def pattern(self) -> str:
        if self.transposed:
            return "transposed"
        if self.dims > 1:
            return "broadcast" if self.broadcast else "strided"
        return "cast" if self.mixed else "dense"


DENSE = Access()


def access_of(output: TensorSpec, operands: Sequence[TensorSpec]) -> Access:
    """The walk of an elementwise kernel, as TensorIterator would set it up."""
    shape = output.shape
    operands = [spec for spec in operands if not spec.host and len(spec.shape) <= len(shape)]
    mixed = any(spec.dtype not in (output.dtype, "bool") for spec in operands) and output.dtype != "bool"
    if is_dense(output) and all(spec[:2] == output[:2] for spec in operands):
        return Access(mixed=True) if mixed else DENSE

    walks = [_broadcast_strides(spec, len(shape)) for spec in (output, *operands)]
    order = sorted((dim for dim, size in enumerate(shape) if size > 1), key=output.strides.__getitem__)
    if not order:
        return DENSE
    sizes, starts = [shape[order[0]]], [order[0]]
    for dim in order[1:]:
        if all(walk[dim] == walk[starts[-1]] * sizes[-1] for walk in walks):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            starts.append(dim)

    broadcast = transposed = jump = revisit = 0
    for spec, walk in zip(operands, walks[1:], strict=True):
        if any(walk[dim] == 0 for dim in starts):
            broadcast += 1
        elif walk[starts[0]] > 1:
            transposed += 1
            jump = max(jump, walk[starts[0]] * spec.item_bytes)
            revisit = max(revisit, output.strides[min(starts, key=walk.__getitem__)])
    count = max(len(operands), 1)
    return Access(len(sizes), sizes[0], broadcast / count, transposed / count, jump, revisit, mixed)


@lru_cache(maxsize=4096)
def is_dense(spec: TensorSpec) -> bool:
    """Whether it fills its memory without gaps or repeats, in any order of dimensions."""
    return _is_packed(sorted(zip(spec.strides, spec.shape, strict=True)))


@lru_cache(maxsize=4096)
def is_contiguous(spec: TensorSpec) -> bool:
    return _is_packed(zip(spec.strides[::-1], spec.shape[::-1], strict=True))


def is_channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) > 3 and spec.strides[1] == 1 and spec.strides[-1] > 1 and spec.shape[1] > 1


def alignment_bytes(item_bytes: int, *counts: int) -> int:
    """The largest power of two, up to 16, that divides each of these element counts in bytes."""
    bits = 16
    for count in counts:
        bits |= count * item_bytes
    return bits & -bits


def _is_packed(inner_first: Iterable[tuple[int, int]]) -> bool:
    expected = 1
    for stride, size in inner_first:
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _broadcast_strides(spec: TensorSpec, rank: int) -> list[int]:
    own = [stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides, strict=True)]
    return [0] * (rank - len(own)) + own
