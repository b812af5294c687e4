"""Torch's rules for the strides of a new tensor, on specs."""

from collections.abc import Sequence

import torch

from lcm.graph import TensorSpec
from lcm.graph.op import ITEM_BYTES

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_BYTES if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Shape = Sequence[int]
contiguous = TensorSpec.contiguous


def is_plain(value: object) -> bool:
    """Whether it is a dense tensor or parameter of no subclass, and so no stand-in either."""
    return (
        type(value) is torch.Tensor or type(value) is torch.nn.Parameter
    ) and value.layout == torch.strided


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    offset = int(tensor.storage_offset())
    return TensorSpec(tuple(tensor.shape), tensor.stride(), DTYPE_NAMES[tensor.dtype], offset)


def ordered(shape: Shape, fastest_first: Sequence[int], dtype: str) -> TensorSpec:
    """A dense tensor whose dimensions lie in the given order."""
    strides, step = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim] = step
        step *= shape[dim] or 1
    return TensorSpec(tuple(shape), tuple(strides), dtype)


def formatted(shape: Shape, dtype: str, channels_last: bool) -> TensorSpec:
    if channels_last and len(shape) in (4, 5):
        return ordered(shape, _channels_last_order(len(shape)), dtype)
    return contiguous(shape, dtype)


def is_contiguous(spec: TensorSpec) -> bool:
    return 0 in spec.shape or _is_dense_in(spec, range(len(spec.shape) - 1, -1, -1))


def is_channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) in (4, 5) and _is_dense_in(spec, _channels_last_order(len(spec.shape)))


def is_dense(spec: TensorSpec) -> bool:
    """Without gaps or overlaps, in any order of dimensions."""
    return is_contiguous(spec) or _is_dense_in(
        spec, sorted(range(len(spec.shape)), key=spec.strides.__getitem__)
    )


def suggests_channels_last(spec: TensorSpec) -> bool:
    """``Tensor::suggest_memory_format``: the strides are in that order, gaps or not."""
    shape, strides = spec.shape, spec.strides
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    least = 0
    for dim in _channels_last_order(len(shape)):
        # A tensor of shape N111 fits both formats, and counts as contiguous.
        if shape[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def suggested(source: TensorSpec, shape: Shape | None = None) -> TensorSpec:
    """A tensor in the memory format that `source` suggests."""
    return formatted(source.shape if shape is None else shape, source.dtype, suggests_channels_last(source))


def like(source: TensorSpec, dtype: str | None = None) -> TensorSpec:
    """``empty_like``: the same strides if they are dense, else the same order of dimensions."""
    if is_dense(source):
        return TensorSpec(source.shape, source.strides, dtype or source.dtype)
    return ordered(source.shape, _stride_order(source.shape, [source.strides]), dtype or source.dtype)


def broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            rank = max(len(shape), len(result))
            pairs = list(zip(_padded(result, rank, 1), _padded(shape, rank, 1), strict=True))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise RuntimeError(f"the shapes {list(result)} and {list(shape)} do not broadcast")
            result = tuple(a if b == 1 else b for a, b in pairs)
    return result


def elementwise(operands: Sequence[TensorSpec], dtype: str) -> TensorSpec:
    """TensorIterator's output: the earlier operands decide the order of its dimensions."""
    first = operands[0]
    if all(operand.shape == first.shape for operand in operands):
        if all(map(is_contiguous, operands)):
            return contiguous(first.shape, dtype)
        if len(first.shape) == 4 and all(map(is_channels_last, operands)):
            return formatted(first.shape, dtype, True)
        if all(operand.strides == first.strides for operand in operands) and is_dense(first):
            return TensorSpec(first.shape, first.strides, dtype)
    shape = broadcast([operand.shape for operand in operands])
    strides = [_broadcast_strides(operand, shape) for operand in operands if operand.shape]
    return ordered(shape, _stride_order(shape, strides), dtype)


def _channels_last_order(rank: int) -> tuple[int, ...]:
    return (1, 3, 2, 0) if rank == 4 else (1, 4, 3, 2, 0)


def _is_dense_in(spec: TensorSpec, fastest_first: Sequence[int]) -> bool:
    shape, strides, step = spec.shape, spec.strides, 1
    for dim in fastest_first:
        if shape[dim] != 1:
            if strides[dim] != step:
                return False
            step *= shape[dim]
    return True


def _padded(values: tuple[int, ...], rank: int, filler: int) -> tuple[int, ...]:
    return (filler,) * (rank - len(values)) + values


def _broadcast_strides(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    own = zip(_padded(spec.shape, len(shape), 1), _padded(spec.strides, len(shape), 0), shape, strict=True)
    return tuple(stride if size == full else 0 for size, stride, full in own)


def _stride_order(shape: Shape, operands: Sequence[Sequence[int]]) -> list[int]:
    """The dimensions, fastest first. A stride of 0 has no say, so this is no total order."""

    def compare(a: int, b: int) -> int:
        for strides in operands:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] - strides[b]
                if shape[a] > shape[b]:
                    return 1
        return 0

    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for earlier in range(start - 1, -1, -1):
            verdict = compare(order[earlier], order[moving])
            if verdict > 0:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif verdict < 0:
                break
    return order
