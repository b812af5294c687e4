import json

import pytest

from tests.planning.programs import training_step


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "step.json"
    training_step().save(path)
    return path


@pytest.fixture
def program(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n\n"
        "def build(batch=1):\n"
        "    return torch.nn.Linear(4096, 4096), (torch.empty(batch, 4096, 4096, device='meta'),)\n"
    )
    return f"{tmp_path / 'net.py'}:build"


def test_compare_prints_a_row_for_each_gpu(cli, saved):
    job = ("--tokens", "1e9", "--price", "h100=2.5", "--price", "A100=$1")
    header, *rows = cli("compare", saved, "-d", "h100,a100", "-d", "l4", *job).out.splitlines()
    assert header.split() == ["device", "step", "tokens/s", "peak", "memory", "fits", "hours", "money"]
    assert [row.split()[0] for row in rows[:3]] == ["h100", "a100", "l4"] and rows[2].endswith("-")
    document = json.loads(cli("compare", saved, "-d", "h100,a100", *job, "--json").out)
    first = document["devices"][0]
    assert document["version"] == 1 and first["cost"]["fits"]
    assert first["money"]["high"] == pytest.approx(2.5 * first["hours"]["high"])


def test_compare_finds_each_gpus_largest_batch(cli, program):
    small, large = json.loads(cli("compare", program, "-d", "t4,h100", "--largest", "batch", "--json").out)[
        "devices"
    ]
    assert 4 * small["largest"] < large["largest"] == large["cost"]["batch_size"] and small["cost"]["fits"]


def test_plan_searches_or_costs_one_plan(cli, saved):
    text = cli("plan", saved, "-d", "h100", "--devices", 16, "--between-gb-s", 50).out
    assert "64 samples a step" in text and "formula at 50 GB/s" in text
    one = ("plan", saved, "-d", "h100", "-n", 8, "--pipeline", 2, "--microbatches", 4, "--bucket-mib", 100)
    assert cli(*one).out.startswith("DDP 4 x pipeline 2, 4 microbatches, 100 MiB buckets on NVIDIA H100")
    (cost,) = json.loads(cli(*one, "--json").out)["plans"]
    assert cost["fits"] and cost["batch_size"] == 64 and len(cost["stages"]) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compare -d h100 --samples 1 --price 2.5", "looks like"),
        ("compare -d h101", "Did you mean"),
        ("compare -d h100 --largest batch --batch 2", "leave out --batch"),
        ("compare -d h100 --largest batch", "Leave out --batch"),
        ("plan -d h100", "--devices N"),
        ("plan -d h100 -n 8 --data 3", "takes 3 devices"),
        ("plan -d h100 -n 2 --memory-limit-gib 1", "Nothing fits"),
        ("plan -d h100 -n 2 --bucket-mib big", "number or auto"),
        ("plan -d h100 -n 2 --between-gb-s 0", "above 0"),
    ],
)
def test_a_bad_request_gets_one_line(cli, saved, arguments, words):
    command, *rest = arguments.split()
    result = cli(command, saved, *rest)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1) and words in result.err
