import json
import os
from pathlib import Path

import pytest

PROGRAM = """
import torch
from torch import nn

def model(widths):
    blocks = [nn.ModuleDict({"up": nn.Linear(1024, n), "down": nn.Linear(n, 1024)}) for n in widths]
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(blocks)
        def forward(self, x):
            for block in self.layers:
                x = block["down"](block["up"](x))
            return x
    return Net(), (torch.empty(4096, 1024),)

def build():
    with torch.device("meta"):
        return model(WIDTHS)
"""
FIRST_RELEASE = Path(__file__).parents[1] / "formats" / "cost-v1.json"
USUAL, WIDER = [1024] * 8, [1024] * 3 + [4096] + [1024] * 4


@pytest.fixture
def predict(cli, tmp_path):
    def call(widths, *options, device="t4"):
        (tmp_path / "net.py").write_text(PROGRAM.replace("WIDTHS", str(widths)))
        return cli("predict", f"{tmp_path}/net.py:build", "-d", device, *options)

    return call


@pytest.fixture
def old(predict, tmp_path):
    (path := tmp_path / "old é.json").write_text(predict(USUAL, "--json").out)
    return path


def rows(text):
    return [" ".join(line.split()) for line in text.partition("Since the baseline")[2].splitlines()[1:]]


def test_the_same_program_is_unchanged_and_passes_the_strictest_gate(predict, old):
    result = predict(USUAL, "--baseline", old, "--max-time-rise", 0, "--max-memory-rise", 0)
    assert (result.code, result.err) == (0, "")
    assert [row.partition(" at ")[0] for row in rows(result.out)] == [
        "time unchanged",
        "peak memory unchanged",
    ]


def test_the_one_layer_that_grew_is_named_first(predict, old):
    shown = rows(predict(WIDER, "--baseline", old).out)
    assert shown[0] == "model 23.1M weights in fp32; was 16.8M weights in fp32"
    header = shown.index("module device time at the peak")
    assert {row.split()[0] for row in shown[header + 1 : header + 3]} == {"layers.3.up", "layers.3.down"}


def test_a_layer_that_gets_an_adapter_is_still_the_same_layer(predict, old):
    shown = rows(predict(USUAL, "--baseline", old, "--lora-rank", 64).out)
    table = shown[shown.index("module device time at the peak") + 1 :]
    assert any(row.startswith("layers.[") and ".up +" in row for row in table)
    assert not any(word in row for row in table for word in ("(new)", "(gone)", ".base"))


def test_layers_that_come_or_go_share_a_row(predict, old):
    for widths, name, word in (
        (USUAL * 2, "layers.[8-15].up", "(new)"),
        (USUAL[:6], "layers.[6-7].up", "(gone)"),
    ):
        assert any(
            row.startswith(name) and word in row for row in rows(predict(widths, "--baseline", old).out)
        )


def test_the_json_is_still_a_cost_and_holds_the_comparison(predict, old):
    cost, before = json.loads(predict(WIDER, "--baseline", old, "--json").out), json.loads(old.read_text())
    changes = cost.pop("baseline")
    assert cost == json.loads(predict(WIDER, "--json").out)
    time = changes["time_ms"]
    assert (time["before"], time["after"]) == (before["time_ms"]["value"], cost["time_ms"]["value"])
    assert time["relative_change"] == pytest.approx(time["after"] / time["before"] - 1)
    for figure, total in (("device_time_ms", "device_time_ms"), ("at_peak_bytes", "peak_memory_bytes")):
        moved = sum(
            each[figure]["after"] - each[figure]["before"] for each in changes["modules"] if figure in each
        )
        assert moved == pytest.approx(changes[total]["after"] - changes[total]["before"], rel=0.01)


@pytest.mark.parametrize(
    ("widths", "gate", "code"),
    [
        (WIDER, [], 0),
        (WIDER, ["--max-time-rise", "5%"], 5),
        (WIDER, ["--max-memory-rise", 2.5], 5),
        (WIDER, ["--max-time-rise", 200, "--max-memory-rise", 200], 0),
        (WIDER, ["--max-time-rise", 5, "--max-time-ms", 0.001], 4),
        (USUAL[:4], ["--max-time-rise", 0, "--max-memory-rise", 0], 0),
    ],
)
def test_only_a_rise_over_the_limit_fails_and_the_answer_is_still_printed(predict, old, widths, gate, code):
    result = predict(widths, "--baseline", old, "--json", *gate)
    assert (result.code, "-rise" in result.err) == (code, bool(code))
    assert "baseline" in json.loads(result.out)


def test_one_file_can_be_the_baseline_and_the_output(predict, old, tmp_path):
    page = tmp_path / "page.html"
    options = ("--baseline", old, "--save", old, "--max-time-rise", 5, "--html", page)
    assert predict(WIDER, *options).code == 5
    assert "layers.3.up" in page.read_text(encoding="utf-8").partition("Since the baseline")[2][:3000]
    assert predict(WIDER, *options).code == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_that_powershell_saved_is_the_same(predict, old, encoding):
    clean = predict(WIDER, "--baseline", old).out
    old.write_text(old.read_text(), encoding=encoding, newline="\r\n")
    assert predict(WIDER, "--baseline", old).out == clean


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_a_baseline_without_ops_can_come_through_a_pipe(predict, old):
    totals = {key: value for key, value in json.loads(old.read_text()).items() if key != "ops"}
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        json.dump(totals, pipe)
    with os.fdopen(reading):
        result = predict(WIDER, "--baseline", f"/dev/fd/{reading}", "--max-time-rise", 5)
    assert (result.code, "no time by module" in result.out) == (5, True)


def test_a_baseline_of_the_first_release_works_and_another_device_or_bundle_is_a_warning(predict):
    result = predict(USUAL, "--baseline", FIRST_RELEASE, "--json")
    changes = json.loads(result.out)["baseline"]
    assert (result.code, changes["time_ms"]["before"], changes["fit_verdict"]["before"]) == (0, 10.5, "fits")
    assert {"body.0.linear", "layers.0.up"} <= {each["module"] for each in changes["modules"]}
    for said in (result.err, str(changes["warnings"]), predict(USUAL, "--baseline", FIRST_RELEASE).out):
        assert "another device: NVIDIA H100" in said and "another bundle: abc123" in said


def edited(**changes):
    return json.dumps(json.loads(FIRST_RELEASE.read_text()) | changes)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "use --save"),
        ("net on Tesla T4", "not JSON"),
        ('{"format": "lcm-plans", "version": 1}', "not the cost of a step"),
        (edited(version=99), "Upgrade lcm"),
        (edited(time_ms={"value": float("nan"), "source": "predicted"}), "nan is no time"),
        (edited(ops=[{"module": "a"}]), "'time_ms' is missing"),
        (edited(question={"weights": {"nf4": "many"}}), "damaged"),
        (edited(time_ms=None), "Leave out --max-time-rise"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_baseline_is_refused_before_the_program_is_built(cli, tmp_path, content, words):
    (path := tmp_path / "old.json").write_text(content)
    result = cli("predict", "missing.py:build", "-d", "t4", "--baseline", path, "--max-time-rise", 5)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert words in result.err and "old.json" in result.err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--max-memory-rise", 5], "Add --baseline"),
        (["--baseline", "nowhere.json"], "Cannot read the baseline"),
        *(
            (["--baseline", FIRST_RELEASE, "--max-time-rise", bad], "no percentage")
            for bad in (-1, "nan", "5ms")
        ),
    ],
)
def test_a_gate_that_cannot_be_checked_is_an_error(cli, options, words):
    result = cli("predict", "missing.py:build", "-d", "t4", *options)
    assert result.code in (1, 2) and words in result.err
