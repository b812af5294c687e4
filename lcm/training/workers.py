"""Training the members of an ensemble, side by side in worker processes. All that they share is on disk."""

import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from lcm.errors import LcmError
from lcm.files import replacing, write_atomically
from lcm.model.batch import Batch
from lcm.model.bundle import id_lookup
from lcm.model.network import Gnn
from lcm.model.setting import Tokens
from lcm.training.fitting import Curve, Hyperparameters, fit, new_network, read_curve, shape_of, whiten

Report = Callable[[str, Curve], None]

_BATCH = "examples.safetensors"
_POLL_S = 1.0


@dataclass(frozen=True)
class MemberTask:
    """One member to train."""

    name: str
    recipe: Hyperparameters
    seed: int
    seen: np.ndarray
    """The mask of the labels that it is trained on."""
    tokens: tuple[str, ...]


def train_members(
    batch: Batch, jobs: Sequence[MemberTask], folder: Path, workers: int, report: Report
) -> list[Gnn]:
    """Members that `folder` holds already are not trained again, and unfinished ones go on."""
    waiting = [job for job in jobs if not _finished(folder, job).exists()]
    if min(workers, len(waiting)) > 1:
        _train_in_workers(batch, waiting, folder, workers, report)
    else:
        for job in waiting:
            _train(batch, job, folder, report)
    members = []
    for job in jobs:
        report(job.name, read_curve(_checkpoint(folder, job)))
        state = safetensors.torch.load(_finished(folder, job).read_bytes())
        members.append(Gnn.of(shape_of(batch, len(job.tokens), job.recipe), state))
    return members


def _train(batch: Batch, job: MemberTask, folder: Path, report: Report) -> None:
    network, ids_of = (
        new_network(shape_of(batch, len(job.tokens), job.recipe), job.seed),
        id_lookup(job.tokens),
    )
    fit(
        network,
        batch,
        job.seen,
        ids_of,
        job.recipe,
        job.seed,
        _checkpoint(folder, job),
        partial(report, job.name),
    )
    whiten(network, batch, job.seen, ids_of)
    # A bundle keeps half precision, so the figures must be of weights that have been rounded to it.
    state = {name: value.half().float() for name, value in network.state_dict().items()}
    write_atomically(_finished(folder, job), safetensors.torch.save(state))


def _train_in_workers(
    batch: Batch, jobs: list[MemberTask], folder: Path, workers: int, report: Report
) -> None:
    _save_batch(folder / _BATCH, batch)
    context, waiting = multiprocessing.get_context("spawn"), list(jobs)
    running: list[tuple[MemberTask, BaseProcess]] = []
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                job = waiting.pop(0)
                running.append(
                    (job, context.Process(target=_work, args=(job, folder, os.getpid()), daemon=True))
                )
                running[-1][1].start()
            time.sleep(_POLL_S)
            for job, process in list(running):
                if _checkpoint(folder, job).exists():
                    report(job.name, read_curve(_checkpoint(folder, job)))
                if process.exitcode:
                    raise LcmError(
                        f"Training {job.name} ended with code {process.exitcode}. Run it again to go on."
                    )
                if process.exitcode == 0:
                    running.remove((job, process))
    finally:
        for _, process in running:
            process.kill()


def _work(job: MemberTask, folder: Path, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    torch.set_num_threads(1)

    def stop_if_orphaned(name: str, curve: Curve) -> None:
        if os.getppid() != parent:
            raise SystemExit(1)

    _train(_load_batch(folder / _BATCH), job, folder, stop_if_orphaned)


def _save_batch(path: Path, batch: Batch) -> None:
    tables = enumerate((batch.ops, batch.sites, batch.graphs))
    columns = {
        f"{index}/{name}": np.ascontiguousarray(each)
        for index, table in tables
        for name, each in table.items()
    }
    with replacing(path) as draft:
        try:
            safetensors.numpy.save_file(columns, draft, {"groups": json.dumps(batch.groups)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _load_batch(path: Path) -> Batch:
    tables: list[dict[str, np.ndarray]] = [{}, {}, {}]
    with safetensors.safe_open(path, "numpy") as file:
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            tables[int(key[0])][key[2:]] = file.get_tensor(key)
        return Batch([Tokens(*each) for each in json.loads(file.metadata()["groups"])], *tables)


def _checkpoint(folder: Path, job: MemberTask) -> Path:
    return folder / f"{job.name}.checkpoint.safetensors"


def _finished(folder: Path, job: MemberTask) -> Path:
    return folder / f"{job.name}.safetensors"
