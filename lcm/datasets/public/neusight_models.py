"""NeuSight's whole fp32 steps of transformers, with its own predictions. They are for testing only."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lcm.datasets.label import Label
from lcm.datasets.public.neusight_ops import STEP
from lcm.datasets.public.recipe import UNTRACED, Benchmark, Pending
from lcm.datasets.public.rows import read_csv
from lcm.devices import DeviceSpec
from lcm.devices.catalogue import find, normalise
from lcm.errors import LcmError
from lcm.files import read_json
from lcm.graph.op import to_json

_FILE = re.compile(r"(?P<model>\w+)-(?P<mode>inf|train)-(?P<seq>\d+)-(?P<batch>\d+)(?:-(?P<variant>\w+))?")
_VARIANTS = {"models": "", "models-compiled": "fusion"}
_SUMMARY_KEY = ("model_name", "mode", "seqlen", "batch", "device")
_JSON_BYTES = 2**20


class MeasuredStep(NamedTuple):
    """One measured step."""

    model: str
    config: Path
    train: bool
    seq: int
    batch: int
    """Over all GPUs."""
    variant: str
    """"" for eager, "fusion" for torch.compile, or a Megatron plan on four GPUs: "dp4", "tp4", "pp4_1"."""
    device: DeviceSpec
    time_ms: float
    reference_ms: float | None
    """What NeuSight predicted."""


def find_tables(root: Path) -> dict[str, Path]:
    return dict.fromkeys(_VARIANTS, root) if _run_files(root) else {}


def read_table(name: str, path: Path) -> Iterator[Pending]:
    for run in read_runs(path):
        if run.variant != _VARIANTS[name]:
            continue
        config = read_json(run.config, "model config", _JSON_BYTES)
        label = Label(
            source="neusight",
            table=name,
            name=f"{run.model}-{'train' if run.train else 'inf'}-{run.seq}-{run.batch}",
            family=config.get("model_type", run.model),
            device=run.device,
            method="wall",  # An event pair around a synchronised step spans the same time.
            torch_version="2.1.0",
            step=replace(STEP, train=run.train, compile=run.variant == "fusion"),
            program=UNTRACED,
            time_ms=run.time_ms,
            reference_ms=run.reference_ms,
        )
        # Its attention is eager, so one graph serves every GPU.
        recipe = Benchmark(
            "transformers",
            run.model,
            run.seq,
            "a100",
            train=run.train,
            fused_attention=False,
            config=to_json(config),
        )
        yield Pending(label, recipe, run.batch)


def read_runs(root: Path) -> list[MeasuredStep]:
    """Every step under `root` whose GPU is in the catalogue and whose model has a config."""
    predictions = _predictions(root)
    runs = []
    for path in _run_files(root):
        name, device = _FILE.fullmatch(path.stem), find(path.parent.name)
        if not name or not device:
            continue
        config = path.parents[2] / "data" / "DLmodel_configs" / f"{name['model']}.json"
        if not config.exists():
            continue
        times = read_json(path, "NeuSight label", _JSON_BYTES)
        if not isinstance(times, dict) or not isinstance(times.get("e2e_latency"), int | float):
            raise LcmError(f"The NeuSight label {path} has no e2e_latency. Get the file again.")
        model, mode, seq, batch, variant = name.groups("")
        key = tuple(map(normalise, (model, mode, seq, batch, path.parent.name)))
        reference_ms = None if variant else predictions.get(key)
        train, time_ms = mode == "train", times["e2e_latency"]
        runs.append(
            MeasuredStep(model, config, train, int(seq), int(batch), variant, device, time_ms, reference_ms)
        )
    return runs


def _run_files(root: Path) -> list[Path]:
    return sorted(root.glob("**/label/*/*.json"))


def _predictions(root: Path) -> dict[tuple[str, ...], float]:
    """NeuSight's predictions, from its summary or an extract. They are only a baseline, and may be absent."""
    predictions: dict[tuple[str, ...], float] = {}
    for path in [*root.glob("**/whole-model.csv"), *root.glob("**/summary/summary.csv")]:
        for row in read_csv(path):
            columns = [name for name in row.cells if "neusight" in name and not re.search("err|ape|%", name)]
            columns = [name for name in columns if "e2e" in name] or columns
            if len(columns) == 1 and row[columns[0]] and not row["options"]:
                key = tuple(normalise(row[column]) for column in _SUMMARY_KEY)
                predictions.setdefault(key, row.number(columns[0]))
    return predictions
