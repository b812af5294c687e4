"""Shape rules for the recurrent layers of cuDNN and oneDNN, and for CUDA's fused cells."""

import math
from typing import Any

import torch

from lcm.graph import TensorSpec as Spec
from lcm.tracing import layouts
from lcm.tracing.layouts import contiguous
from lcm.tracing.shapes.registry import rule

# What backward needs of each hidden unit at each step, by cuDNN's mode (ReLU, tanh, LSTM, GRU). cuDNN does
# not document its reserve. The GRU's is as measured on an H100, and the others count the gates and the cell.
_RESERVED_VALUES = (1, 1, 5, 6)


@rule("_cudnn_rnn")
def _cudnn_rnn(input: Spec, weight_buf: Spec, hx: Spec, cx: Spec | None, **layer: Any) -> tuple[Spec, ...]:
    directions, layers = 1 + layer["bidirectional"], layer["num_layers"]
    width = directions * (layer["proj_size"] or layer["hidden_size"])
    shape = (*input.shape[:-1], width)
    output = contiguous(shape, input.dtype)
    if layer["batch_first"] and len(shape) == 3:
        output = layouts.ordered(shape, (2, 0, 1), input.dtype)
    values = layers * directions * layer["hidden_size"] * _RESERVED_VALUES[layer["mode"]]
    values += (layers - 1) * width * (2 if layer["dropout"] else 1)
    reserve_bytes = math.prod(input.shape[:-1]) * values * input.item_bytes if layer["train"] else 0
    hidden, cell = contiguous(hx.shape, hx.dtype), contiguous(cx.shape if cx else (0,), hx.dtype)
    return output, hidden, cell, contiguous((reserve_bytes,), "uint8"), weight_buf


@rule("_cudnn_rnn_backward")
def _cudnn_rnn_backward(
    input: Spec, weight: list[Spec], hx: Spec, cx: Any, output_mask: Any, **layer: Any
) -> Any:
    gradient = contiguous(input.shape, input.dtype)
    if layer["batch_first"] and len(input.shape) == 3:
        gradient = layouts.ordered(input.shape, (2, 0, 1), input.dtype)
    weights = [layouts.like(spec) for spec in weight] if output_mask[3] else []
    return gradient, layouts.like(hx), cx and layouts.like(cx), weights


@rule("mkldnn_rnn_layer")
def _onednn_lstm(input: Spec, hx_: Spec, cx_: Spec, hidden_size: int, **_: Any) -> tuple[Spec | None, ...]:
    """One direction of one layer, on the CPU. The tests hold the workspace to the real one."""
    steps, batch, features = input.shape
    item, widest = input.item_bytes, max(features, hidden_size)

    def row_bytes(count: int, item_bytes: int) -> int:
        padded = -(-count * item_bytes // 64) * 64
        return padded if padded // item_bytes % 256 else padded + 64

    each_step = row_bytes(4 * hidden_size, item), row_bytes(hidden_size, item)
    each_state = row_bytes(widest, item), *[row_bytes(widest, 4)] * 2, hidden_size * item, hidden_size * 4
    parts = [steps * batch * row for row in each_step] + [2 * (steps + 1) * batch * row for row in each_state]
    workspace = contiguous((sum(-(-part // 4096) * 4096 for part in parts),), "uint8")
    output = contiguous((steps, batch, hidden_size), input.dtype)
    return output, layouts.like(hx_), layouts.like(cx_), workspace if torch.is_grad_enabled() else None


@rule("_thnn_fused_lstm_cell")
def _lstm_cell(input_gates: Spec, cx: Spec, **_: Any) -> tuple[Spec, ...]:
    state = contiguous(cx.shape, cx.dtype)
    return state, state, contiguous(input_gates.shape, cx.dtype)


@rule("_thnn_fused_gru_cell")
def _gru_cell(hx: Spec, **_: Any) -> tuple[Spec, Spec]:
    batch, hidden = hx.shape
    return contiguous(hx.shape, hx.dtype), contiguous((batch, 5 * hidden), hx.dtype)


@rule("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad_hy: Spec, has_bias: bool, **_: Any) -> tuple[Spec | None, ...]:
    batch, hidden = grad_hy.shape
    gates = contiguous((batch, 3 * hidden), grad_hy.dtype)
    bias = contiguous((3 * hidden,), grad_hy.dtype) if has_bias else None
    return gates, gates, contiguous(grad_hy.shape, grad_hy.dtype), bias, bias
