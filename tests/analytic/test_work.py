import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import lcm
from lcm.analytic.queues import queues_ms
from lcm.analytic.roofline import roofline_ms
from lcm.analytic.work import work_of
from lcm.devices import resolve_device
from lcm.graph import Op, Step, TensorSpec


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def works(program, *args, **options):
    graph = lcm.capture(program, args, device="rtx4090", **options)
    return [work for work in (work_of(node.op) for node in graph.nodes) if work.kind != "view"]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(7, 9), (3, 5, 7)),
        (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 17)),
        (nn.Conv2d(4, 6, (3, 1), padding=1), (2, 4, 9, 9)),
        (nn.Conv3d(4, 6, 2, dilation=2), (2, 4, 5, 5, 5)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
    ],
)
def test_flops_agree_with_torchs_counter_in_training(layer, shape):
    model, x = nn.Sequential(nn.PReLU(), layer), torch.ones(shape)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    found = works(model, x, train=True, loss=torch.sum)
    assert sum(work.matrix_flops for work in found) == counter.get_total_flops()


def test_causal_attention_does_half_the_work():
    q = meta(2, 4, 512, 64)
    (full,) = works(functional.scaled_dot_product_attention, q, q, q)
    (causal,) = works(lambda q: functional.scaled_dot_product_attention(q, q, q, is_causal=True), q)
    assert full.matrix_flops == 4 * 2 * 4 * 512 * 512 * 64
    assert causal.matrix_flops == pytest.approx(full.matrix_flops / 2, rel=0.01)


def test_few_indices_and_a_summed_loss_wait_for_each_read():
    def reads(program, count, *others):
        return sum(work.serial_reads for work in works(program, meta(count, dtype=torch.int64), *others))

    assert [reads(functional.embedding, count, meta(1000, 64)) for count in (2, 16, 17)] == [4, 32, 0]
    scores = meta(4096, 1000)
    assert reads(lambda ids, scores: functional.nll_loss(scores, ids), 4096, scores) == 48
    assert reads(lambda ids, scores: functional.nll_loss(scores, ids, reduction="none"), 4096, scores) == 0


@pytest.mark.parametrize(("layout", "blocks"), [(torch.contiguous_format, 8 * 64), (torch.channels_last, 0)])
def test_cudnn_starts_a_block_for_each_plane_that_it_normalises(layout, blocks):
    with torch.device("meta"):
        norm = nn.BatchNorm2d(64).eval()
    (work,) = works(norm, meta(8, 64, 7, 7).to(memory_format=layout))
    assert work.blocks == blocks


def test_an_embedding_reads_only_the_rows_that_it_picks():
    (work,) = works(functional.embedding, meta(10, dtype=torch.int64), meta(50_000, 64))
    assert (work.read_bytes, work.written_bytes) == (10 * 64 * 2 + 80, 10 * 64 * 2)


@pytest.mark.parametrize(
    ("program", "variant"),
    [
        (lambda x: x + x, "pointwise.dense"),
        (lambda x: x + x[:, :1], "pointwise.broadcast"),
        (lambda x: x + x.t(), "pointwise.transposed"),
        (lambda x: x[:, :32].relu(), "pointwise.strided"),
        (lambda x: x.float(), "copy.cast"),
        (lambda x: x.sum(0), "reduction.outer"),
        (lambda x: x.sum(1), "reduction.inner"),
    ],
)
def test_strides_decide_the_kernel(program, variant):
    assert [work.variant for work in works(program, meta(64, 64))] == [variant]


def test_a_call_that_breaks_its_schema_is_costed_as_unknown():
    spec = TensorSpec.contiguous((4,))
    work = work_of(Op("aten.convolution", (), (spec,), (spec,)))
    assert (work.kind, work.moved_bytes) == ("other", 32)


def test_tf32_follows_torchs_switches():
    (work,) = works(torch.mm, *[meta(4096, 4096, dtype=torch.float32)] * 2)
    a100 = resolve_device("a100")
    assert roofline_ms(work, a100, Step()) == pytest.approx(2 * 4096**3 / 19.5e9)
    assert roofline_ms(work, a100, Step(matmul_tf32=True)) == pytest.approx(2 * 4096**3 / 156e9)


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 5), st.booleans()), max_size=12))
def test_two_queues_agree_with_playing_the_step_out(ops):
    host = device = 0.0
    for host_ms, device_ms, sync in ops:
        host += host_ms
        device = max(device, host) + device_ms
        host = device if sync else host
    columns = np.array(ops).reshape(-1, 3).T
    assert queues_ms(columns[0], columns[1], np.flatnonzero(columns[2])) == pytest.approx(device, abs=1e-9)
