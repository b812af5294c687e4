import json

import pytest

import lcm

PROGRAM = """
import torch

def build():
    print("building")
    return torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU()), (torch.ones(64, 512),)
"""


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "my modèle.py"
    path.write_text(PROGRAM)
    return f"{path}:build"


def test_a_named_model_is_predicted_as_json(cli):
    result = cli(
        "predict", "timm:resnet18", "--device", "rtx4090", "--batch", 256, "--autocast", "fp16", "--json"
    )
    cost = json.loads(result.out)
    assert (result.code, cost["format"], cost["version"], cost["batch_size"]) == (0, "lcm-cost", 1, 256)
    assert cost["device"]["short_name"] == "rtx4090"
    assert len(cost["bundle_hash"]) == 16
    assert cost["time_ms"]["low"] < cost["time_ms"]["value"] < cost["time_ms"]["high"]
    assert cost["fits"] is True
    assert {op["dtype"] for op in cost["ops"] if op["name"] == "aten.convolution"} == {"float16"}


def test_the_table_goes_to_stdout_alone_and_the_exports_to_their_files(cli, program, tmp_path):
    files = {name: tmp_path / f"out.{name}" for name in ("csv", "html", "timeline")}
    result = cli(
        "predict", program, "-d", "t4", *(part for name in files for part in (f"--{name}", files[name]))
    )
    assert (result.code, result.err) == (0, "building\n")
    assert "on Tesla T4" in result.out.splitlines()[0]
    assert "\x1b" not in result.out
    assert all("aten.addmm" in path.read_text() for path in files.values())


@pytest.mark.parametrize(("no_color", "bold"), [("", True), ("1", False)])
def test_a_terminal_gets_bold_headings_unless_no_color_is_set(cli, program, monkeypatch, no_color, bold):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert ("\x1b[1m" in cli("predict", program, "-d", "t4").out) is bold


@pytest.mark.parametrize(
    ("checks", "code"),
    [
        (["--require-fit", "--max-time-ms", 1000], 0),
        (["--require-fit", "--memory-limit-gib", 0.001], 3),
        (["--memory-limit-gib", 0.001], 0),
        (["--max-time-ms", 1e-4], 4),
    ],
)
def test_a_failed_check_has_its_own_exit_code_and_the_answer_is_still_printed(cli, program, checks, code):
    result = cli("predict", program, "-d", "t4", "--json", *checks)
    assert result.code == code
    assert json.loads(result.out)["time_ms"]["value"] > 0
    assert ("lcm: It " in result.err) is bool(code)


def test_a_saved_graph_is_predicted_for_another_gpu_but_takes_no_step_options(cli, tmp_path):
    import torch

    lcm.capture(torch.exp, (torch.empty(4096),), device="h100").save(path := tmp_path / "graph.json")
    assert cli("predict", path, "-d", "a100").code == 0
    result = cli("predict", path, "-d", "a100", "--autocast", "bf16")
    assert (result.code, "--autocast" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["timm:resnet5O", "-d", "h100"], "resnet50"),
        (["timm:resnet18", "-d", "h1OO"], "Unknown device"),
        (["timm:resnet18"], "--device"),
        (["timm:resnet18", "-d", "h100", "--batch", 0], "--batch"),
        (["timm:resnet18", "-d", "h100", "--fallback", "maybe"], "auto"),
        (["timm:resnet18", "-d", "h100", "--max-time-ms", "nan"], "--max-time-ms"),
        (["timm:resnet18", "-d", "h100", "--store", __file__], "store"),
        (["timm:resnet18", "-d", "h100", "--optimizer", "sgd"], "Add --train"),
        (["missing.json", "-d", "h100"], "missing.json"),
    ],
)
def test_bad_input_is_one_line(cli, arguments, words):
    result = cli("predict", *arguments)
    assert (result.code in (1, 2), result.out, result.err.count("\n")) == (True, "", 1)
    assert words in result.err


def test_the_compile_mode_and_the_allocators_setting_are_flags(cli, program):
    flags = ("--compile-mode", "reduce-overhead", "--expandable-segments", "--json")
    cost = json.loads(cli("predict", program, "-d", "h100", *flags).out)
    assert (cost["compiled"], cost["compile_mode"], cost["expandable_segments"]) == (
        True,
        "reduce-overhead",
        True,
    )
    assert cli("predict", program, "-d", "h100", "--compile-mode", "fast").code == 1


def test_a_program_that_saves_as_it_is_built_replaces_no_file(cli, tmp_path):
    checkpoint, script = tmp_path / "best.pt", tmp_path / "saving.py"
    checkpoint.write_bytes(b"trained")
    script.write_text(f"""
import torch
def build():
    model = torch.nn.Linear(8, 8, device="meta")
    torch.save(model.state_dict(), {str(checkpoint)!r})
    return model, (torch.ones(2, 8),)
""")
    assert cli("predict", f"{script}:build", "-d", "h100").code == 0
    assert checkpoint.read_bytes() == b"trained"
