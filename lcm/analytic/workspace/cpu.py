"""The workspaces of oneDNN and torch's own CPU kernels, as the profiler's memory events show them."""

from lcm.analytic.allocator import round_up
from lcm.analytic.work import Work
from lcm.analytic.workspace.copies import convolution_tensors, packed_bytes
from lcm.devices import DeviceSpec
from lcm.graph import Op
from lcm.graph.kinds import base_name

_BLOCK_CHANNELS = 16


def scratch_bytes(op: Op, work: Work, device: DeviceSpec) -> int:
    name = base_name(op.name)
    match work.kind:
        case "linalg" | "other":
            return work.temporary_bytes
        case "convolution":
            return _convolution(op, work, device)
        case "norm" if name == "native_batch_norm_backward":
            return packed_bytes(op.inputs[0]) if op.arg("output_mask", (True,))[0] else 0
        case "attention" if work.backward:  # The incoming gradient is copied unless its heads lie innermost.
            gradient = op.inputs[0]
            return packed_bytes(gradient) if gradient.strides[1] > gradient.strides[2] else 0
        case "rnn":  # The gates of every time step, and oneDNN's own layout of the weights.
            gates = work.batch * work.m * work.n * op.inputs[0].item_bytes
            return gates + sum(map(packed_bytes, op.inputs[1:3])) * (1 + work.backward)
        case "reduction" if name == "mean" and op.inputs[0].item_bytes == 2:
            return 4 * op.inputs[0].numel
        case "pointwise" | "reduction" if op.outputs and "float" in op.outputs[0].dtype:
            # A kernel has one dtype, so other operands are cast first. CUDA casts them as it reads.
            result = op.outputs[0]
            masks = ("bool",) if name.startswith(("where", "masked", "native_dropout")) else ()
            others = (spec for spec in op.inputs if spec.dtype not in (result.dtype, *masks))
            return sum(spec.numel for spec in others) * result.item_bytes
    return 0


def _convolution(op: Op, work: Work, device: DeviceSpec) -> int:
    image, weight, result = convolution_tensors(op, work)
    batch, plain = image.shape[0], work.stride == work.dilation == 1
    # ConvParams::use_mkldnn, in ATen's Convolution.cpp, leaves small fp32 work to im2col and a matmul.
    one_matmul = plain and work.window == 1 and batch < 16 and device.processors == 1
    tiny = batch == work.batch == 1 and min(weight.shape[2:]) <= 3 and image.numel <= 20_480
    if image.item_bytes > 4 or (image.item_bytes == 4 and (one_matmul or tiny)):
        return 0 if plain and work.window == 1 else work.m * work.k * image.item_bytes
    if work.channels_last and work.backward:
        # Each group's weight gradient is padded to a block each way. Only small depthwise kernels are spared.
        spared = "depthwise" in work.variant and work.window <= 9
        outputs = work.batch * round_up(work.n, _BLOCK_CHANNELS)
        padded = packed_bytes(weight._replace(shape=(outputs, *weight.shape[1:])), _BLOCK_CHANNELS)
        return packed_bytes(weight) + (packed_bytes(weight) if spared else padded)
    if work.channels_last:
        return packed_bytes(weight)
    # oneDNN works on copies whose channels lie in blocks. It reads an image of a few channels in place.
    source = packed_bytes(image, _BLOCK_CHANNELS if image.shape[1] > 4 else 1)
    target = packed_bytes(result, _BLOCK_CHANNELS)
    if work.backward:
        return max(source + target, 2 * source * (work.stride > 1), packed_bytes(weight))
    return max(source * (image.shape[1] > 4) + packed_bytes(weight), target)
