"""Each rule against a call in the H100's runs. The bytes are those of the allocator's events in that call."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lcm
from lcm.analytic.workspace import workspace_prior
from lcm.devices import resolve_device

H100 = resolve_device("h100")
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
FLASH, EFFICIENT, CUDNN = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)


def meta(*shape, dtype=FP32, last=False):
    layout = torch.channels_last if last else torch.contiguous_format
    tensor = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    return tensor.requires_grad_(dtype.is_floating_point)


def ids(*shape):
    return meta(*shape, dtype=torch.int64)


def workspace(name, function, *tensors, backward=False):
    """Of the last op whose name ends in `name`. A gradient lies as its result does."""

    def program(*tensors):
        with torch.set_grad_enabled(backward):
            output = function(*tensors)
        if backward:
            wanted = [tensor for tensor in tensors if tensor.requires_grad]
            torch.autograd.grad(output, wanted, torch.empty_like(output))

    graph = lcm.capture(program, tensors, device=H100)
    *_, op = (node.op for node in graph.nodes if node.name.endswith(name))
    return workspace_prior(op, H100, graph.step)


def about(measured_bytes):
    """A block may be larger than its request."""
    return pytest.approx(measured_bytes, rel=0.03, abs=20_000)


@pytest.mark.parametrize(
    ("image", "weight", "dtype", "last", "options", "measured_bytes"),
    [
        ((6, 1280, 32, 32), (1280, 1280, 3, 3), BF16, False, {"padding": 1}, 60_948_992),
        ((64, 256, 14, 14), (256, 256, 3, 3), BF16, True, {"padding": 1}, 0),
        ((256, 256, 14, 14), (512, 256, 1, 1), FP16, False, {}, 0),
        ((256, 512, 7, 7), (1024, 512, 1, 1), FP16, False, {}, 38_535_680),
        ((256, 256, 14, 14), (256, 1, 3, 3), FP16, False, {"padding": 1, "groups": 256}, 0),
        ((39, 32, 208, 170), (16, 16, 3, 4), FP16, False, {"groups": 2}, 174_138_880),
        ((1, 512, 50, 50), (512, 16, 3, 3), FP16, True, {"padding": 1, "groups": 32}, 0),
        ((192, 48, 8, 8), (48, 24, 3, 3), BF16, True, {"stride": 2, "padding": 1, "groups": 2}, 2_003_456),
        ((8, 3, 36, 36), (1664, 3, 4, 4), FP16, False, {"stride": 4, "padding": 2}, 0),
        ((6, 4, 128, 128), (320, 4, 3, 3), FP16, False, {"padding": 1}, 62 * 2**20),
        ((8, 3, 512, 512), (64, 3, 7, 7), BF16, False, {"stride": 2, "padding": 3}, 100_713_984),
        ((25, 3, 224, 224), (32, 3, 3, 3), FP32, False, {"stride": 2, "padding": 1}, 0),
        ((310, 3, 224, 224), (16, 3, 7, 7), FP32, True, {"padding": 3}, 186_664_448),
    ],
)
def test_a_convolution(image, weight, dtype, last, options, measured_bytes):
    tensors = (meta(*shape, dtype=dtype, last=last) for shape in (image, weight))
    assert workspace("convolution", partial(F.conv2d, **options), *tensors) == about(measured_bytes)


@pytest.mark.parametrize(
    ("image", "weight", "last", "options", "measured_bytes"),
    [
        ((111, 64, 20, 20), (192, 64, 3, 3), False, {"padding": 1}, 27_262_464),
        ((8, 256, 64, 64), (1024, 256, 1, 1), False, {}, 8_388_608),
        ((32, 2064, 1, 1), (176, 2064, 1, 1), True, {}, 10_752),
        ((30, 1392, 9, 9), (1392, 1, 5, 5), False, {"padding": 2, "groups": 1392}, 0),
        ((256, 288, 16, 16), (288, 1, 7, 7), True, {"padding": 3, "groups": 288}, 110 * 2**20),
        ((5, 128, 27, 27), (128, 4, 3, 3), False, {"padding": 1, "groups": 32}, 1_866_752),
        ((139, 512, 28, 28), (512, 16, 3, 3), True, {"padding": 1, "groups": 32}, 0),
    ],
)
def test_a_convolutions_gradients(image, weight, last, options, measured_bytes):
    tensors = (meta(*shape, dtype=BF16, last=last) for shape in (image, weight))
    found = workspace("convolution_backward", partial(F.conv2d, **options), *tensors, backward=True)
    assert found == about(measured_bytes)


def test_a_transposed_convolution():
    tensors = meta(5, 16, 105, 253, dtype=BF16), meta(16, 8, 3, 3, dtype=BF16)
    assert workspace("convolution", partial(F.conv_transpose2d, stride=2), *tensors) == about(13_042_176)


@pytest.mark.parametrize(
    ("kernel", "backward", "query", "key", "measured_bytes"),
    [
        (CUDNN, True, (2, 20, 2048, 64), (2, 20, 2048, 64), 21_299_712),
        (EFFICIENT, True, (256, 6, 49, 32), (256, 6, 49, 32), 25_491_456),
        (EFFICIENT, False, (20, 1, 1024, 512), (20, 1, 1024, 512), 41_943_040),
        (FLASH, True, (43, 4, 169, 64), (43, 4, 169, 64), 11_448_320),
        (FLASH, False, (43, 4, 169, 64), (43, 4, 169, 64), 0),
        (FLASH, False, (2, 24, 114, 128), (2, 24, 192, 128), 5_647_360),
        (FLASH, False, (2, 4, 1206, 128), (2, 1, 1206, 128), 14_935_552),
        (FLASH, False, (10, 12, 1, 80), (10, 3, 8832, 80), 372_736),
    ],
)
def test_attention(kernel, backward, query, key, measured_bytes):
    tensors = (meta(*shape, dtype=BF16) for shape in (query, key, key))
    attend = partial(F.scaled_dot_product_attention, enable_gqa=query[1] != key[1])
    with sdpa_kernel(kernel):
        found = workspace("attention" + "_backward" * backward, attend, *tensors, backward=backward)
    assert found == about(measured_bytes)


@pytest.mark.parametrize(
    ("shape", "dtype", "forward_bytes", "backward_bytes"),
    [
        ((256, 64, 112, 112), FP16, 10_357_760, 17_128_448),
        ((256, 16, 112, 112), FP32, 25_892_352, 17_128_448),
    ],
)
def test_batch_norm_in_channels_last(shape, dtype, forward_bytes, backward_bytes):
    def norm(image, weight, bias):
        return F.batch_norm(image, None, None, weight, bias, training=True)

    tensors = meta(*shape, dtype=dtype, last=True), meta(shape[1]), meta(shape[1])
    assert workspace("batch_norm", norm, *tensors) == about(forward_bytes)
    assert workspace("batch_norm_backward", norm, *tensors, backward=True) == about(backward_bytes)
    assert workspace("batch_norm", norm, meta(*shape, dtype=dtype), *tensors[1:]) == 0


def layer_norm(x, *affine):
    return F.layer_norm(x, x.shape[-1:], *affine)


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight)


def group_norm(x, *affine):
    return F.group_norm(x, 32, *affine)


def bags(indices, table):
    return F.embedding_bag(indices, table, mode="sum")


GROUP_NORM = meta(375, 736, 12, 12, dtype=BF16), meta(736, dtype=BF16), meta(736, dtype=BF16)


@pytest.mark.parametrize(
    ("name", "function", "tensors", "measured_bytes"),
    [
        ("sum", lambda x: x.sum((0, 1)), [meta(19, 196, 384, dtype=BF16)], 11_600_384),
        ("mean", lambda x: x.mean((2, 3)), [meta(128, 768, 48, 48, dtype=FP16, last=True)], 150_998_016),
        ("std", lambda x: x.std(0), [meta(1059, 432)], 15_041_024),
        ("count_nonzero", torch.count_nonzero, [meta(4, 435_609)], 15_685_120),
        ("logsumexp", lambda x: x.logsumexp(-1), [meta(2, 298_742)], 2_391_552),
        ("multinomial", lambda x: x.multinomial(1), [meta(6, 2_557_174)], 61_382_656),
        ("roll", lambda x: x.roll((2, 2), (2, 3)), [meta(67, 192, 22, 22, dtype=BF16)], 12_452_352),
        ("sort", torch.sort, [meta(8, 39_894)], 10_458_624),
        ("topk", lambda x: x.topk(8), [meta(1206, 1920)], 1_888_768),
        ("c2r", lambda x: torch.fft.irfft2(torch.fft.rfft2(x)), [meta(3, 32, 128, 128)], 6_389_760),
        ("safe_softmax", lambda x: torch._safe_softmax(x, -1), [meta(81, 12, 64, 64)], 4_044_288),
        ("softmax_backward_data", lambda x: x.softmax(-1), [meta(81, 12, 64, 64)], 15_925_248),
        ("layer_norm", lambda x: layer_norm(x.mT), [meta(32, 768, 1500, dtype=FP16)], 73_728_000),
        ("layer_norm_backward", layer_norm, [meta(142_371, 512), meta(512), meta(512)], 16_779_776),
        ("layer_norm_backward", layer_norm, [meta(65_536, 288), meta(288), meta(288)], 0),
        ("rms_norm_backward", rms_norm, [meta(149_089, 512), meta(512)], 12_585_472),
        ("group_norm", group_norm, GROUP_NORM, 2_208_768),
        ("group_norm_backward", group_norm, GROUP_NORM, 3_409_408),
        ("dense_backward", F.embedding, [ids(32, 512), meta(30_522, 1024)], 74_618_880),
        ("dense_backward", F.embedding, [ids(54_860), meta(4, 256, dtype=FP16)], 2_223_104),
        (
            "index_put_",
            lambda x, at, values: x.index_put_((at,), values, accumulate=True),
            [meta(22_528, 2048, dtype=BF16), ids(22_528), meta(22_528, 2048, dtype=BF16)],
            1_091_072,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kernel_of_torchs_own(name, function, tensors, measured_bytes):
    assert workspace(name, function, *tensors, backward="backward" in name) == about(measured_bytes)


def test_an_embedding_bags_gradient():
    found = workspace("bag_backward", bags, ids(512, 10), meta(200_000, 64), backward=True)
    assert found == pytest.approx(1.8 * 2**20, rel=0.2)


def test_a_recurrent_layer():
    layer = nn.GRU(512, 512, 2, batch_first=True, device="meta", dtype=FP16)
    found = workspace("_cudnn_rnn", layer, meta(16, 32, 512, dtype=FP16))
    assert found == pytest.approx(27_787_264, rel=0.1)
