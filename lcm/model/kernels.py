"""An op as the kernels that it launches, each described by the numbers that its features are made from."""

import struct
from operator import attrgetter
from typing import NamedTuple

from lcm.analytic.work import Work, work_of
from lcm.analytic.work.parts import parts_of
from lcm.graph import Op
from lcm.graph.kinds import Kind, base_name, is_on_host
from lcm.graph.op import per_op

ABSENT = -1

_FROM_WORK = """read_bytes written_bytes matrix_flops lane_ops extra_bytes transfer_bytes launches elements
    backward batch m n k alignment_bytes first_transposed second_transposed bias causal groups skew rows
    row_length window stride dilation channels width image_dims channels_last parts inner_bytes serial_reads
    access.dims access.run access.broadcast access.transposed access.jump_bytes access.revisit
    access.mixed block_elements blocks""".split()  # noqa: SIM905
NUMBERS = (
    *(name.removeprefix("access.") for name in _FROM_WORK),
    *("first_bytes", "second_bytes", "new_bytes"),
)
_read_work = attrgetter(*_FROM_WORK)
_pack = struct.Struct(f"{len(NUMBERS)}d").pack
_UNREAD = {"fprop": 1, "dgrad": 1, "wgrad": 2}
"""The gradient of a convolution's input reads only the weight, and that of its weight only the input."""


KernelClass = tuple[str, Kind, str, str, str, bool, bool, bool]
"""All of a kernel but its sizes. Many kernels share one, so what follows from it is worked out once."""


class KernelRow(NamedTuple):
    kernel_class: KernelClass
    numbers: bytes
    """The `NUMBERS` as doubles. Joining these is the quickest way to a table."""
    moved_bytes: int
    first: int
    """The index of its largest input, or ABSENT."""
    second: int


class Part(NamedTuple):
    """One of the kernels of an op. Its operands are counted through the op's inputs and then its outputs."""

    op: Op
    moved_bytes: int
    first: int
    second: int
    leads: bool
    """It is the main one, which writes the op's results and holds its workspace."""


def kernels_of(op: Op, *, split: bool) -> tuple[Part, ...]:
    """With `split`, an op that a GPU runs as several calls has a kernel for each. A view has none."""
    kind = work_of(op).kind
    if kind in ("view", "collective") or is_on_host(op):
        return ()
    if split and kind == "convolution" and (parts := _split(op)):
        return parts
    _, _, moved_bytes, first, second = row_of(op)
    return (Part(op, moved_bytes, first, second, True),)


@per_op
def row_of(op: Op) -> KernelRow:
    work = work_of(op)
    (first_bytes, first), (second_bytes, second) = _largest_inputs(op, work)
    scale = min(work.read_bytes / max(first_bytes + second_bytes, 1), 1)  # A gather reads part of its table.
    return KernelRow(
        (
            *(op.name, work.kind, work.variant, work.detail, work.dtype),
            *(work.backward, work.matrix_flops > 0, work.batch > 0),
        ),
        _pack(*_read_work(work), first_bytes * scale, second_bytes * scale, op.output_bytes),
        work.moved_bytes,
        first,
        second,
    )


def example_of(kernel_class: KernelClass) -> tuple[str, Work]:
    """The op's base name, and work of this class that has no real sizes."""
    name, kind, variant, detail, dtype, backward, has_matrix_flops, is_batched = kernel_class
    work = Work(
        kind, variant, detail, dtype, matrix_flops=has_matrix_flops, backward=backward, batch=is_batched
    )
    return base_name(name), work


def _largest_inputs(op: Op, work: Work) -> tuple[tuple[int, int], tuple[int, int]]:
    """(bytes, index) of the two largest."""
    unread = _UNREAD.get(work.detail) if work.backward else None
    first = second = (0, ABSENT)
    for index, spec in enumerate(op.inputs):
        if not spec.host and index != unread:
            size = spec.touched_bytes
            if size > first[0] or first[1] == ABSENT:
                first, second = (size, index), first
            elif size > second[0] or second[1] == ABSENT:
                second = (size, index)
    return first, second


@per_op
def _split(op: Op) -> tuple[Part, ...]:
    """Empty for an op that is its own only part."""
    if (parts := parts_of(op))[0] is op:
        return ()
    lead = next((part for part in parts if part.name == op.name), parts[-1])
    found = []
    for part in parts:
        ((kernel, moved_bytes, first, second, _),) = kernels_of(part, split=False) or kernels_of(
            op, split=False
        )
        if part.mutates:  # It adds the bias to the result.
            first, second = len(op.inputs), ABSENT
        elif part.name == "aten.clone":
            first = op.inputs.index(part.inputs[0])
        found.append(Part(kernel, moved_bytes, first, second, part is lead))
    return tuple(found)
