from dataclasses import replace

import pytest
import torch
from torch import nn

import lcm
from lcm import LcmError

WEIGHT_BYTES = 4 * 2048 * 2048


def program(device="meta", width=2048, batch=8192):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False, device=device) for _ in range(3)))
    return model, (torch.ones(batch, width, device=device),)


def capture(**options):
    return lcm.capture(*program(), device="h100", train=True, loss=torch.sum, optimizer="sgd", **options)


def test_the_passes_repeat_and_the_update_does_not():
    one, many = (lcm.predict(capture(microbatches=count), device="h100", store=None) for count in (1, 100))
    for phase, calls in {"forward": 100, "optimizer": 1}.items():
        before, after = (cost.group_by("phase")[phase].time_ms.value for cost in (one, many))
        assert after == pytest.approx(calls * before, rel=0.05)
    assert many.time_ms.value == pytest.approx(100 * one.time_ms.value, rel=0.05)
    assert many.batch_size == 100 * one.batch_size
    assert [op.moved_bytes for op in many.ops if op.name == "aten.add_"] == [99 * 3 * WEIGHT_BYTES] * 3
    # The peak comes as the last layer's gradient is made. A later microbatch has all three beside it.
    assert many.peak_memory_bytes.value - one.peak_memory_bytes.value == pytest.approx(
        3 * WEIGHT_BYTES, rel=0.01
    )


def test_the_count_is_saved_and_only_a_count_over_one_is_hashed(tmp_path):
    graph = capture(microbatches=3)
    graph.save(tmp_path / "step.json")
    assert lcm.Graph.load(tmp_path / "step.json").microbatches == 3
    assert len({replace(graph, microbatches=count).hash for count in (1, 2, 3)}) == 3
    assert capture(microbatches=1).hash == capture().hash


def test_one_microbatch_is_never_measured_in_place_of_all():
    graph = lcm.capture(*program("cpu", 8, 2), device="cpu", train=True, loss=torch.sum, microbatches=2)
    with pytest.raises(LcmError, match="one microbatch at a time"):
        lcm.measure(graph, device="cpu", store=None)


def test_what_cannot_accumulate_is_refused():
    model, args = program()
    for function, options, words in [
        (model, {"microbatches": 2}, "train=True"),
        (model, {"microbatches": 0, "train": True}, "whole number"),
        (model, {"microbatches": 1.5, "train": True}, "whole number"),
        (lambda x: model(x).sum().backward(), {"microbatches": 2, "train": True}, "its own backward"),
    ]:
        with pytest.raises(LcmError, match=words):
            lcm.capture(function, args, device="h100", **options)
