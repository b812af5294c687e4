"""The workspaces on a GPU: those that cuBLAS keeps, and those of attention and recurrent layers."""

from lcm.analytic.allocator import MIB, round_up
from lcm.analytic.work import Work
from lcm.analytic.workspace.copies import packed_bytes
from lcm.analytic.workspace.cudnn import convolution_bytes
from lcm.analytic.workspace.kernels import temporary_bytes
from lcm.devices import DeviceSpec
from lcm.graph import Graph, Op, Step

CUBLASLT_BYTES = MIB

_CUBLAS_NAMES = "mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _scaled_mm _int_mm"
_CUBLAS_OPS = frozenset(f"aten.{name}{in_place}" for name in _CUBLAS_NAMES.split() for in_place in ("", "_"))


def cublas_workspaces(graph: Graph, device: DeviceSpec) -> list[tuple[int, int]]:
    """(the node that first needs it, bytes) for each workspace that cuBLAS and cuBLASLt keep for good.

    There is one for each thread and stream, and backward runs on a thread of its own.
    """
    # From parseChosenWorkspaceSize, in ATen's CublasHandlePool.cpp.
    size = 32 * MIB if (device.compute_capability or (0, 0)) >= (9, 0) else 8_519_680
    first_use: dict[tuple[bool, int, int], int] = {}
    for index, node in enumerate(graph.nodes):
        if node.op.name in _CUBLAS_OPS:
            place = node.phase == "backward", node.stream
            first_use.setdefault((*place, size), index)
            if takes_cublaslt(node.op):
                first_use.setdefault((*place, CUBLASLT_BYTES), index)
    return [(index, size) for (_, _, size), index in first_use.items()]


def takes_cublaslt(op: Op) -> bool:
    """It adds a bias vector or applies scales as it multiplies."""
    adds = op.name in ("aten.addmm", "aten._addmm_activation") and op.inputs and len(op.inputs[0].shape) == 1
    return bool(adds) or op.name == "aten._scaled_mm"


def scratch_bytes(op: Op, work: Work, device: DeviceSpec, step: Step) -> int:
    match work.kind:
        case "convolution":
            return convolution_bytes(op, work, device, step)
        case "attention":
            return _attention_backward(op) if work.backward else _attention(op)
        case "rnn":
            return _recurrent(op)
    return temporary_bytes(op, device)


def _attention(op: Op) -> int:
    """The efficient kernel sums an output that is too wide for its registers in fp32."""
    output = op.outputs[0]
    wide = "efficient" in op.name and output.item_bytes == 2 and output.shape[-1] > 128
    return 4 * output.numel if wide else 0


def _attention_backward(op: Op) -> int:
    """The queries' gradient is summed in fp32, beside one sum a row. Only cuDNN does not pad it to tiles."""
    query, key, value = op.inputs[1:4]
    length_dim = -2 if "scaled_dot_product" in op.name else -3
    length, size = query.shape[length_dim], query.shape[-1]
    heads = query.numel // (length * size)
    if "cudnn" in op.name:
        values = length * (size + 1)
    elif "efficient" in op.name:
        tile = 128 if query.item_bytes == 2 and size > 64 else 64
        values = round_up(length, tile) * round_up(size, 64) + length
        if query.item_bytes == 2 and size > 128:  # So are a tile's keys and values.
            values += 2 * 64 * round_up(size, 128)
    else:
        values = round_up(length, 128) * (round_up(size, 32) + 1)
    # Grouped keys and values get one gradient a query head.
    repeats = heads * key.shape[length_dim] * size // key.numel
    return 4 * heads * values + (repeats * (packed_bytes(key) + packed_bytes(value)) if repeats > 1 else 0)


def _recurrent(op: Op) -> int:
    """Each layer and direction has scratch for cuBLAS, a copy of its weights, and the gates of every step."""
    sequence = op.inputs[0]
    weights = [op.inputs[weight.index] for weight in op.arg("weight")]
    cells = op.arg("num_layers") * (1 + bool(op.arg("bidirectional")))
    gates = sequence.numel // sequence.shape[-1] * weights[0].shape[0] * sequence.item_bytes
    return cells * (8 * MIB + 2 * gates) + sum(map(packed_bytes, weights))
