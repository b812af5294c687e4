"""Training the members of an ensemble, one after another or side by side in worker processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import joblib
import numpy as np
import safetensors.torch
import torch

from lcm.errors import LcmError
from lcm.files import replacing, write_atomically
from lcm.model.batch import Batch
from lcm.model.bundle import id_lookup
from lcm.model.network import Gnn
from lcm.training.loop import Curve, Hyperparameters, fit, new_network, read_curve, shape_of, whiten

Report = Callable[[str, Curve], None]
"""It is told a member's name and its losses so far."""

_BATCH_FILE = "examples.joblib"
_POLL_S = 1.0


@dataclass(frozen=True)
class MemberTask:
    """One member to train."""

    name: str
    hyperparameters: Hyperparameters
    seed: int
    seen: np.ndarray
    """The mask of the labels that it is trained on."""
    tokens: tuple[str, ...]

    def checkpoint(self, folder: Path) -> Path:
        return folder / f"{self.name}.checkpoint.safetensors"

    def weights(self, folder: Path) -> Path:
        return folder / f"{self.name}.safetensors"


def train_members(
    batch: Batch, tasks: Sequence[MemberTask], folder: Path, workers: int, report: Report
) -> list[Gnn]:
    """Members that `folder` holds already are not trained again, and unfinished ones go on."""
    waiting = [task for task in tasks if not task.weights(folder).exists()]
    if min(workers, len(waiting)) > 1:
        _train_in_workers(batch, waiting, folder, workers, report)
    else:
        for task in waiting:
            _train(batch, task, folder, partial(report, task.name))
    members = []
    for task in tasks:
        report(task.name, read_curve(task.checkpoint(folder)))
        state = safetensors.torch.load(task.weights(folder).read_bytes())
        members.append(Gnn.of(shape_of(batch, len(task.tokens), task.hyperparameters), state))
    return members


def _train(batch: Batch, task: MemberTask, folder: Path, report: Callable[[Curve], None]) -> None:
    network = new_network(shape_of(batch, len(task.tokens), task.hyperparameters), task.seed)
    ids_of = id_lookup(task.tokens)
    fit(network, batch, task.seen, ids_of, task.hyperparameters, task.seed, task.checkpoint(folder), report)
    whiten(network, batch, task.seen, ids_of)
    # A bundle keeps half precision, so the figures must be of weights that have been rounded to it.
    state = {name: value.half().float() for name, value in network.state_dict().items()}
    write_atomically(task.weights(folder), safetensors.torch.save(state))


def _train_in_workers(
    batch: Batch, tasks: list[MemberTask], folder: Path, workers: int, report: Report
) -> None:
    """The workers map the batch from one file, and their progress is read from their checkpoints."""
    with replacing(folder / _BATCH_FILE) as draft:
        joblib.dump(batch, draft)
    context = multiprocessing.get_context("spawn")
    workers_end, own_end = context.Pipe(duplex=False)
    with ProcessPoolExecutor(workers, context, _start_worker, (workers_end,)) as pool, own_end:
        running = {pool.submit(_work, task, folder): task for task in tasks}
        while running:
            finished = wait(running, _POLL_S).done
            for task in running.values():
                if task.checkpoint(folder).exists():
                    report(task.name, read_curve(task.checkpoint(folder)))
            for future in finished:
                if isinstance(future.exception(), BrokenExecutor):
                    raise LcmError("A training process died, perhaps out of memory. Run it again to go on.")
                future.result()
                del running[future]


def _start_worker(pipe: Connection) -> None:
    """A worker exits once the parent's end of `pipe` closes, so it outlives neither an error nor a kill."""

    def exit_with_parent() -> None:
        pipe.poll(None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    torch.set_num_threads(1)


def _work(task: MemberTask, folder: Path) -> None:
    _train(joblib.load(folder / _BATCH_FILE, mmap_mode="c"), task, folder, lambda curve: None)
