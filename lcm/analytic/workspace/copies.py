"""The copies that torch makes, on any device, of inputs that a kernel cannot read as they lie."""

from lcm.analytic.allocator import round_up
from lcm.analytic.work import Work
from lcm.analytic.work.access import is_channels_last, is_contiguous
from lcm.graph import Op, TensorSpec

_IMAGE_NORMS = ("batch_norm", "batch_norm_backward", "group_norm", "group_norm_backward")


def packing_bytes(op: Op, work: Work, cuda: bool) -> int:
    if cuda and op.name.startswith("aten.native_batch_norm"):  # Its kernels take any strides.
        return 0
    if op.name == "aten.roll":  # It rolls one dimension at a time.
        return op.output_bytes * (len(op.arg("dims", ())) > 1)
    if work.kind == "matmul":  # BLAS needs one unit stride.
        operands = op.inputs[work.bias : work.bias + 2]
        return sum(packed_bytes(spec) for spec in operands if 1 not in spec.strides[-2:])
    if work.kind == "convolution":
        given, channels_last = op.inputs[: 2 + work.backward], work.channels_last
    elif work.kind in ("norm", "softmax", "pool", "resample"):
        takes_either = op.name.endswith(_IMAGE_NORMS) or work.kind in ("pool", "resample")
        given, channels_last = op.inputs, takes_either and any(map(is_channels_last, op.outputs[:1]))
    else:
        return 0
    return sum(packed_bytes(spec) for spec in given if len(spec.shape) > 1 and not _lies(spec, channels_last))


def packed_bytes(spec: TensorSpec, channel_multiple: int = 1) -> int:
    """The size of a copy without gaps or broadcasts, whose second dimension may be padded."""
    if channel_multiple == 1:
        return spec.numel * spec.item_bytes
    return spec.numel // spec.shape[1] * round_up(spec.shape[1], channel_multiple) * spec.item_bytes


def convolution_tensors(op: Op, work: Work) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """The image, the weight and the result, of a convolution or of its backward."""
    if work.backward:
        return op.inputs[1], op.inputs[2], op.inputs[0]
    return op.inputs[0], op.inputs[1], op.outputs[0]


def _lies(spec: TensorSpec, channels_last: bool) -> bool:
    if channels_last and len(spec.shape) > 3:
        shape, strides = ((batch, *rest, channels) for batch, channels, *rest in spec[:2])
        spec = TensorSpec(shape, strides, spec.dtype)
    return is_contiguous(spec)
