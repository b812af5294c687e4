"""torch.compile's modes are modelled, or the answer says that they are not."""

import pytest
import torch

import lcm

X = torch.empty(8, 256, device="meta")


def model(width=256, depth=30):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, device="meta") for _ in range(depth)))


def predict(program, x=X, **options):
    return lcm.predict(program, x, device="h100", store=None, **options)


def test_cuda_graphs_spare_the_host():
    default, replayed = (predict(model(), compile=mode) for mode in (True, "reduce-overhead"))
    assert replayed.host_time_ms.value == pytest.approx(0.1 + 30 * 0.001)
    assert (default.bound, replayed.bound == "host") == ("host", False)
    assert replayed.device_time_ms < replayed.time_ms < default.host_time_ms
    assert replayed.device_time_ms.value == default.device_time_ms.value
    assert replayed.device_time_ms.high > default.device_time_ms.high
    assert any("CUDA graphs" in reason for reason in replayed.reasons)


def test_the_optimizer_cannot_use_the_pool_of_a_cuda_graph():
    x = torch.empty(4096, 4096, device="meta")
    step = {"train": True, "loss": torch.mean, "optimizer": "adamw"}
    default, replayed = (
        predict(model(4096, 8), x, compile=mode, **step) for mode in (True, "reduce-overhead")
    )
    assert replayed.peak_memory_bytes.value - default.peak_memory_bytes.value == pytest.approx(
        x.nbytes, rel=0.05
    )
    assert replayed.least_memory_bytes.value >= default.least_memory_bytes.value + x.nbytes


def test_a_step_that_writes_its_inputs_may_run_without_cuda_graphs():
    layers = model()
    default, replayed = (
        predict(lambda x: layers(x.add_(1)), compile=mode) for mode in (True, "reduce-overhead")
    )
    assert replayed.time_ms.high > default.time_ms.value
    assert any("writes to its inputs" in reason for reason in replayed.reasons)


@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs", "lite"])
def test_what_is_not_modelled_is_said(mode):
    cost = predict(model(), compile=mode, tolerance=10)
    assert cost.uncertain and any(mode in reason and "not modelled" in reason for reason in cost.reasons)


@pytest.mark.parametrize("mode", ["reduce_overhead", "", {"mode": "default"}])
def test_an_unknown_mode_is_refused(mode):
    with pytest.raises(lcm.LcmError, match="reduce-overhead"):
        predict(model(), compile=mode)


@pytest.mark.parametrize(
    ("compile", "mode", "words"),
    [(False, None, "eager"), ("default", "default", "compiled"), ("lite", "lite", "compiled (lite)")],
)
def test_the_answer_says_how_the_step_runs(compile, mode, words):
    cost = predict(model(), compile=compile)
    assert (cost.to_dict()["compiled"], cost.to_dict()["compile_mode"]) == (bool(mode), mode)
    assert f", {words}\n" in str(cost) and f", {words}<" in cost.to_html()


def test_a_wrapped_program_brings_its_mode():
    in_place, by_forward, in_part = model(), model(), model()
    in_place.compile(mode="max-autotune")
    by_forward.forward = torch.compile(by_forward.forward, mode="reduce-overhead")
    in_part[0].compile()
    programs = [
        (torch.compile(model()), "default"),
        (torch.compile(model(), mode="reduce-overhead"), "reduce-overhead"),
        (torch.compile(lambda x: x + 1, options={"triton.cudagraphs": True}), "reduce-overhead"),
        (in_place, "max-autotune"),
        (by_forward, "reduce-overhead"),
        (torch.compile(model(), backend="eager"), "another backend"),
        (torch.compiler.disable(model()), None),
        (in_part, None),
    ]
    assert [predict(program).compile_mode for program, _ in programs] == [mode for _, mode in programs]
    assert any("compiled on their own" in reason for reason in predict(in_part).reasons)


def test_a_graph_keeps_its_mode_apart(tmp_path):
    plain, default, other = (
        lcm.capture(model(), X, device="h100", compile=m) for m in (True, "default", "lite")
    )
    other.save(tmp_path / "graph.json")
    assert plain.hash == default.hash != other.hash == lcm.Graph.load(tmp_path / "graph.json").hash
