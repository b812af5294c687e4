"""The folder of labels, and the splits."""

import random
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from lcm.analytic.work import engines
from lcm.datasets.cache import load_labels, save_table
from lcm.datasets.label import Label
from lcm.datasets.public import ops
from lcm.datasets.splits import family_folds, grid_folds
from lcm.devices import resolve_device
from lcm.errors import LcmError
from lcm.graph import Step, Target
from lcm.graph.graph import graph_of
from lcm.workloads.families import timm_family, torchvision_family

SAMPLE = Path(__file__).parents[1] / "formats" / "labels-v1"


def matmul(m=8, k=16, n=32, **fields):
    graph = graph_of(ops.linear(m, k, n, bias=False), target=Target("cuda"))
    label = Label(
        "made-up", "ops", "mm", "mm", resolve_device("t4"), "events", "2.1", Step(), graph, 0.5, alone=True
    )
    return replace(label, **fields)


def model(**fields):
    return matmul(alone=False, table="models", **fields)


def test_every_field_survives(tmp_path):
    step = model(
        device=replace(resolve_device("h100"), name="Another GPU", memory_bytes=2**30),
        step=Step(train=True, compile=True),
        host_time_ms=0.25,
        peak_memory_bytes=2**35,
        reserved_memory_bytes=2**36,
        op_times_ms={0: 0.125},
        op_host_times_ms={0: 0.01},
        op_workspace_bytes={0: 512},
        input_copy_bytes=7,
        reference_ms=0.4,
        software="cu128",
    )
    save_table(tmp_path / "here", "made-up", "models", [step])
    save_table(tmp_path / "here", "made-up", "ops", [matmul()])
    (tmp_path / "here").rename(tmp_path / "moved")
    loaded, alone = load_labels(tmp_path / "moved")
    assert replace(loaded, program=loaded.graph()) == step
    assert alone == matmul()


def test_a_folder_of_version_1():
    step, alone = load_labels(SAMPLE)
    assert (alone.time_ms, alone.device.short_name, alone.graph().nodes[0].name) == (0.5, "t4", "aten.mm")
    assert (step.op_times_ms, len(step.graph())) == ({0: 0.125}, 1)


def test_sampling_is_seeded_and_spares_whole_models(tmp_path):
    save_table(tmp_path, "made-up", "ops", [matmul(m, name=str(m)) for m in range(1, 50)])
    save_table(tmp_path, "made-up", "models", [model()] * 9)
    first, again, other = (
        load_labels(tmp_path, ops_per_table=lambda table: 5, seed=seed) for seed in (0, 0, 1)
    )
    assert first == again != other
    assert [sum(label.alone is alone for label in first) for alone in (True, False)] == [5, 9]
    assert len(load_labels(tmp_path, wanted=lambda source, table: table == "models")) == 9


def test_each_table_has_its_own_size_of_sample(tmp_path):
    sizes = {"few": 2, "many": 7, "all": 99}
    for table in sizes:
        save_table(tmp_path, "made-up", table, [matmul(m) for m in range(1, 11)])
    tables = [label.table for label in load_labels(tmp_path, ops_per_table=sizes.get)]
    assert [tables.count(table) for table in sizes] == [2, 7, 10]


def test_missing_damaged_and_newer_labels(tmp_path):
    with pytest.raises(LcmError, match=r"no labels in .* `lcm import"):
        load_labels(tmp_path)
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    with pytest.raises(LcmError, match="Unknown imported source 'timm'"):
        load_labels(tmp_path, ["timm"])
    path = tmp_path / "labels" / "made-up" / "ops.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata({"lcm-labels": "2"}), path)
    with pytest.raises(LcmError, match="Upgrade lcm"):
        load_labels(tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(LcmError, match=r"damaged.*`lcm import made-up` again"):
        load_labels(tmp_path)


def test_family_folds_spread_each_source_and_ignore_order():
    labels = [
        model(source="large", family=f"f{f}", name=f"{f}-{i}") for f in range(30) for i in range(f % 4 + 1)
    ]
    labels += [model(source="small", family=f"f{f}", name=f"{f}-{i}") for f in range(5) for i in range(3)]
    folds = family_folds([*labels, matmul()])
    assert folds.keys() == {f"f{f}" for f in range(30)}
    assert {folds[f"f{f}"] for f in range(5)} == set(range(5))
    assert family_folds(random.Random(0).sample(labels, len(labels))) == folds != family_folds(labels, seed=1)
    with pytest.raises(LcmError, match="at least 5 model families"):
        family_folds(labels[:4])


def test_a_held_out_size_is_seen_neither_as_n_nor_as_k():
    grid = list(product(range(1, 11), repeat=2))
    masks = grid_folds([matmul(k=k, n=n) for k, n in grid])
    assert set(masks.sum(axis=0)) == {1, 2}
    for mask in masks:
        seen = {size for sides, held_out in zip(grid, mask, strict=True) if not held_out for size in sides}
        assert len(seen) == 8
        assert all(set(sides) - seen for sides, held_out in zip(grid, mask, strict=True) if held_out)


@pytest.mark.parametrize(
    "op_of",
    [
        lambda size, other: engines.paged_attention(other, 1, size, 2, 2, 8, fp8=False, window=other),
        lambda size, other: engines.experts(other, size, 8 * other, 4, 2.0, "fp8", 0.0),
        lambda size, other: engines.quantized_linear(other, size, size, "nvfp4"),
    ],
    ids=["context", "hidden size", "unpacked size"],
)
def test_an_engines_ops_of_one_size_are_held_out_together_and_once(op_of):
    labels = [
        matmul(program=graph_of(op_of(32 * size, other))) for size in range(1, 6) for other in (1, 2, 3)
    ]
    held_out = sorted(mask.nonzero()[0].tolist() for mask in grid_folds(labels))
    assert held_out == [[first, first + 1, first + 2] for first in range(0, 15, 3)]
    with pytest.raises(LcmError, match="at least 5 sizes in a table, and there are 4"):
        grid_folds(labels[:12])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("wide_resnet50_2", "wide_resnet50_2"),
        ("mnasnet1_0", "mnasnet_100"),
        ("mobilenet_v2", "mobilenetv2_100"),
        ("mobilenet_v3_small", "mobilenetv3_small_100"),
        ("densenet121", "tv_densenet121"),
        ("vgg16_bn", "vgg16.tv_in1k"),
        ("swin_v2_t", "swinv2_tiny_window8_256"),
    ],
)
def test_an_architecture_has_one_family_in_every_library(ours, theirs):
    assert torchvision_family(ours) == timm_family(theirs)
