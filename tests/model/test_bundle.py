import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lcm
from lcm.model.bundle import SHIPPED, load_bundle, shipped
from lcm.model.calibration import conformal_quantile
from lcm.model.setting import known_as

FORMATS = Path(__file__).parents[1] / "formats"


def test_the_shipped_bundle_is_small_and_trained():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 10e6
    assert {"resnet", "vision_transformer"} <= set(shipped().family_folds)


@pytest.mark.parametrize(("name", "time_ms"), [("bundle-v1", 0.0185992), ("bundle-v2", 0.0755622)])
def test_each_format_gives_the_answer_that_it_gave(name, time_ms):
    graph = lcm.Graph.load(FORMATS / "graph-v1.json")
    cost = lcm.predict(graph, device="a100", bundle=FORMATS / name, store=None)
    assert cost.device_time_ms.value == pytest.approx(time_ms, rel=1e-4)


def test_saving_and_loading_changes_nothing(tmp_path):
    state = torch.get_rng_state()
    replace(shipped()).save(tmp_path / "my bündle")
    copy = load_bundle(tmp_path / "my bündle")
    assert (copy.hash, copy.calibration) == (shipped().hash, shipped().calibration)
    assert torch.equal(torch.get_rng_state(), state)


def rewrite(folder, **changes):
    card = json.loads((folder / "bundle.json").read_text())
    (folder / "bundle.json").write_text(
        json.dumps(card | changes, indent=4).replace("\n", "\r\n"), "utf-8-sig"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: rewrite(folder, version=99), "Upgrade lcm"),
        (lambda folder: rewrite(folder, members=9), "do not match their hash"),
        (lambda folder: (folder / "weights.safetensors").write_bytes(b"\0" * 99), "do not match their hash"),
        (lambda folder: (folder / "weights.safetensors").unlink(), "Cannot read"),
        (lambda folder: (folder / "bundle.json").write_text("{"), "cut off"),
        (lambda folder: (folder / "bundle.json").unlink(), "is no bundle"),
    ],
)
@pytest.mark.parametrize("name", ["bundle-v1", "bundle-v2"])
def test_damage_is_one_line(tmp_path, cli, name, damage, message):
    damage(shutil.copytree(FORMATS / name, tmp_path / "bundle"))
    result = cli("predict", FORMATS / "graph-v1.json", "--device", "a100", "--bundle", tmp_path / "bundle")
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert message in result.err


def test_an_editor_may_have_saved_its_card_again(tmp_path):
    rewrite(shutil.copytree(FORMATS / "bundle-v1", tmp_path / "bundle"))
    assert load_bundle(tmp_path / "bundle").hash == load_bundle(FORMATS / "bundle-v1").hash


def test_a_cpu_that_shares_only_its_name_is_not_taken_for_ours():
    bundle = shipped()
    ours = next(device for device in bundle.devices if device.kind == "cpu")
    assert known_as(replace(ours, fp32_tflops=ours.fp32_tflops * 1.05), bundle.devices) == ours
    assert known_as(replace(ours, fp32_tflops=ours.fp32_tflops / 3), bundle.devices).name != ours.name


def test_a_conformal_bound_covers_nine_in_ten_even_from_few_errors():
    draws = np.random.default_rng(0).exponential(size=(4000, 20))
    assert np.mean([each[-1] <= conformal_quantile(each[:-1]) for each in draws]) == pytest.approx(
        0.9, abs=0.015
    )
