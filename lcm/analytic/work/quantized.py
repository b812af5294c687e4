"""The kernels of quantisation libraries, which torch has no op for: each as an op, and its work."""

import math

from lcm.analytic.work.access import Access
from lcm.analytic.work.engines import distinct_experts
from lcm.analytic.work.formats import FP8
from lcm.analytic.work.record import Work
from lcm.graph import Input, Op, TensorSpec
from lcm.graph.kinds import BLOCKWISE_UPDATE, DEQUANTIZE, PACKED_MATMUL, QUANTIZE

_TILE_ROWS, _UNPACKING_OPS = 128, 2.0
"""A kernel unpacks each weight anew for each tile of rows. Round numbers that bring a pair of such matmuls
near aiconfigurator's int4 and mxfp4 experts."""
_MOST_LEARNED_ROWS = 64


def dequantize(packed: TensorSpec, result: TensorSpec) -> Op:
    """A cast that also scales: of packed weights, or of the sums of an integer matmul."""
    return Op(DEQUANTIZE, (("input", Input(0)),), (packed,), (result,))


def quantize(rows: TensorSpec, result: TensorSpec) -> Op:
    """A cast that first finds the largest value of each row."""
    return Op(QUANTIZE, (("input", Input(0)),), (rows,), (result,))


def packed_matmul(
    rows: TensorSpec, packed: TensorSpec, result: TensorSpec, inner: int, arithmetic: str, *, routed: bool
) -> Op:
    """A matmul that unpacks its weights as it goes. They are `packed` as (matrices, columns, bytes).

    The matrices share out the rows: as a router chose if they are `routed`, and otherwise evenly.
    """
    tensors = (("input", Input(0)), ("weight", Input(1)))
    args = (*tensors, ("inner", inner), ("arithmetic", arithmetic), ("routed", routed))
    return Op(PACKED_MATMUL, args, (rows, packed), (result,))


def _cast(op: Op, work: Work) -> None:
    work.variant, work.access = "copy.cast", Access(mixed=True)
    work.dtype = max(op.inputs[0], op.outputs[0], key=lambda spec: (spec.numel, spec.item_bytes)).dtype
    work.lane_ops = 4.0 * work.elements


def _packed_matmul(op: Op, work: Work) -> None:
    packed = op.inputs[1]
    (held, work.n, _), work.k = packed.shape, op.arg("inner")
    rows = op.outputs[0].numel // work.n
    active = distinct_experts(held, rows) if op.arg("routed") else held
    work.read_bytes -= int(packed.touched_bytes * (1 - active / held))
    work.variant, work.dtype, work.second_transposed = "matmul.plain", op.arg("arithmetic"), True
    work.batch, work.m, work.groups, work.detail = 1, rows, held, "grouped" if held > 1 else ""
    work.matrix_flops = 2.0 * rows * work.n * work.k
    work.lane_ops = op.outputs[0].numel
    if work.dtype in ("float16", "bfloat16", "float32"):
        tiles = active * math.ceil(rows / active / _TILE_ROWS)
        work.lane_ops += _UNPACKING_OPS * tiles * work.n * work.k
    # The network gives these a fraction of the time that vLLM's take, so it must not vouch for them.
    has_one_scale = work.dtype == FP8 and packed.shape[2] == work.k
    if held > 1 and (rows > _MOST_LEARNED_ROWS * active or has_one_scale):
        work.variant, work.detail, work.launches = "other.matmuls", "", 3


def _blockwise_update(op: Op, work: Work) -> None:
    """8-bit states are looked up in a table, and searched for in it again."""
    work.variant, work.elements = "optimizer.fused", op.inputs[0].numel
    work.lane_ops = work.elements * (96.0 if op.inputs[2].item_bytes == 1 else 24.0)


RULES = {
    DEQUANTIZE: _cast,
    QUANTIZE: _cast,
    PACKED_MATMUL: _packed_matmul,
    BLOCKWISE_UPDATE: _blockwise_update,
}
