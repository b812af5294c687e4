"""Convolutions part by part, grouped matmuls and attention's heads, worked out by hand."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import lcm
from lcm.analytic.work import work_of
from lcm.analytic.work.parts import parts_of
from lcm.graph import Input, Op, TensorSpec
from lcm.graph.kinds import is_free

IMAGE_BYTES, WEIGHT_BYTES, RESULT_BYTES = 2 * 8 * 5 * 5 * 4, 16 * 8 * 3 * 3 * 4, 2 * 16 * 3 * 3 * 4
FLOPS = 2 * (2 * 16 * 3 * 3) * (8 * 3 * 3)


def ops_of(program, *args, **options):
    graph = lcm.capture(program, args, device="h100", **options)
    return [node.op for node in graph.nodes if not is_free(node.op)]


def image():
    return torch.empty(2, 8, 5, 5)


def trained(model):
    """The convolutions of its step. The loss gives them a dense gradient."""
    found = ops_of(model, image(), train=True, loss=lambda y: y.square().sum())
    return [op for op in found if "convolution" in op.name]


def passes(layer):
    """Its forward and its backward op, with the input's gradient wanted."""
    return trained(nn.Sequential(nn.PReLU(), layer))


def names(op):
    return [work_of(part).detail or part.name.removeprefix("aten.") for part in parts_of(op)]


def test_a_convolution_is_a_kernel_for_each_result_and_torchs_own_ops_for_the_bias():
    forward, backward = passes(nn.Conv2d(8, 16, 3))
    assert (names(forward), names(backward)) == (["fprop", "add_"], ["dgrad", "wgrad", "sum"])
    (fprop, add), (dgrad, wgrad, total) = parts_of(forward), parts_of(backward)
    works = list(map(work_of, (fprop, dgrad, wgrad)))
    assert [(work.read_bytes, work.written_bytes) for work in works] == [
        (IMAGE_BYTES + WEIGHT_BYTES, RESULT_BYTES),
        (RESULT_BYTES + WEIGHT_BYTES, IMAGE_BYTES),
        (RESULT_BYTES + IMAGE_BYTES, WEIGHT_BYTES),
    ]
    assert {(work.matrix_flops, work.launches, work.bias) for work in works} == {(FLOPS, 1, False)}
    assert [add] == ops_of(
        lambda y, bias: (y * 2).add_(bias), torch.empty(2, 16, 3, 3), torch.empty(1, 16, 1, 1)
    )[1:]
    assert (total.outputs[0].shape, work_of(total).rows, work_of(total).row_length) == ((16,), 16, 18)


def test_only_the_wanted_gradients_are_parts():
    _, first_layer = trained(nn.Conv2d(8, 16, 3, bias=False))
    _, frozen = passes(nn.Conv2d(8, 16, 3).requires_grad_(False))
    assert (names(first_layer), names(frozen)) == (["wgrad"], ["dgrad"])


def test_a_transposed_convolution_swaps_cudnns_passes():
    forward, backward = passes(nn.ConvTranspose2d(8, 16, 3, bias=False))
    assert (names(forward), names(backward)) == (["dgrad"], ["fprop", "wgrad"])


def test_a_tensor_in_another_layout_is_copied_first():
    layer = nn.Conv2d(8, 16, 3, bias=False)
    (op,) = ops_of(layer, image().to(memory_format=torch.channels_last))
    copy, kernel = parts_of(op)
    assert (copy.name, copy.inputs[0].strides, copy.outputs[0].strides) == (
        "aten.clone",
        (72, 9, 3, 1),
        (72, 1, 24, 8),
    )
    assert kernel.inputs == (op.inputs[0], copy.outputs[0])
    (sliced,) = ops_of(lambda x: layer(x[..., :4]), image())
    copy, kernel = parts_of(sliced)
    assert (copy.outputs[0].strides, work_of(sliced).launches, work_of(kernel).launches) == (
        (160, 20, 4, 1),
        2,
        1,
    )


def test_torchs_own_depthwise_kernel_adds_its_bias_itself():
    (op,) = ops_of(nn.Conv2d(8, 8, 3, groups=8), image())
    assert parts_of(op) == (op,)


def test_any_other_op_and_a_malformed_convolution_are_their_own_only_part():
    (op,) = ops_of(torch.sin, image())
    malformed = replace(op, name="aten.convolution")
    assert (parts_of(op), parts_of(malformed)) == ((op,), (malformed,))


def grouped(*shapes):
    first, second, result = (TensorSpec.contiguous(shape, "bfloat16") for shape in shapes)
    return work_of(
        Op("aten._grouped_mm", (("self", Input(0)), ("mat2", Input(1))), (first, second), (result,))
    )


@pytest.mark.parametrize(
    ("shapes", "detail", "products"),
    [
        (((6, 8), (4, 8, 16), (6, 16)), "grouped", 6 * 8 * 16),
        (((4, 6, 8), (8, 16), (6, 16)), "grouped", 6 * 8 * 16),
        (((6, 8), (8, 16), (4, 6, 16)), "grouped_depth", 6 * 8 * 16),
        (((4, 6, 8), (4, 8, 16), (4, 6, 16)), "grouped", 4 * 6 * 8 * 16),
    ],
)
def test_groups_share_out_the_work_of_a_flat_operand(shapes, detail, products):
    work = grouped(*shapes)
    assert (work.detail, work.groups, work.matrix_flops) == (detail, 4, 2 * products)


def test_a_grouped_matmul_reads_only_the_experts_that_get_rows():
    """Two rows reach 1.75 of four."""
    assert grouped((2, 8), (4, 8, 16), (2, 16)).read_bytes == 2 * 8 * 2 + 1.75 * 8 * 16 * 2


def test_a_grouped_matmul_without_groups_is_costed_as_unknown():
    assert grouped((6, 8), (8, 16), (6, 16)).kind == "other"


def test_query_heads_that_share_a_key_head_do_all_the_work_and_read_less():
    query, key = (torch.empty(2, heads, 128, 64, dtype=torch.bfloat16) for heads in (8, 2))
    (op,) = ops_of(lambda q, k: functional.scaled_dot_product_attention(q, k, k, enable_gqa=True), query, key)
    work = work_of(op)
    assert (work.groups, work.matrix_flops) == (4, 4 * 2 * 8 * 128 * 128 * 64)
    assert work.read_bytes == query.nbytes + 2 * key.nbytes
