"""A plan's jobs in order, traced ahead and kept on disk, so that the device's time goes to measuring."""

import gzip
import hashlib
import itertools
import json
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import lcm
from lcm.campaign.clock import Clock
from lcm.campaign.plan import PARTS, Curriculum, Part, WorkItem
from lcm.devices.machine import usable_cores
from lcm.errors import LcmError, first_line
from lcm.files import cache_dir, read_json, write_atomically
from lcm.graph import Step
from lcm.graph.format import MAX_BYTES
from lcm.store.record import program_from_json, program_to_json
from lcm.store.rows import spec_from_json, spec_to_json
from lcm.workloads.pool import Pool
from lcm.workloads.zoo import ZooModel

Skip = Callable[[str], None]
"""It is told why a part of a round is left out."""

_AHEAD_PER_PROCESS = 4


def tracing_processes(kind: str) -> int:
    """A CPU under measurement must do nothing else. A GPU's host must keep cores free to issue its work."""
    return 0 if kind == "cpu" else min(max(usable_cores() // 2 - 1, 0), 6)


def prepared(
    plan: Curriculum, rounds: int | None, processes: int, clock: Clock, skip: Skip
) -> Generator[WorkItem, None, None]:
    """Without `processes`, each part is traced here, when it is due."""
    numbers = itertools.count() if rounds is None else range(rounds)
    where = str(_folder(plan).absolute()), spec_to_json(plan.device), plan.seed
    tasks = ((*where, number, part) for number in numbers for part in PARTS)
    with Pool(_prepare, max(processes, 1)) as pool:
        parts: Iterator[Callable[[], Any]] = (
            _ahead(pool, tasks, processes, clock)
            if processes
            else (partial(_prepare, *task) for task in tasks)
        )
        while clock.left_s() and (rows := next(parts, None)):
            try:
                jobs = [job_from_row(row) for row in rows()]
            except TimeoutError:
                return
            except Exception as error:  # One model that a library's release breaks must not end the campaign.
                skip(first_line(error))
            else:
                yield from jobs


def _ahead(
    pool: Pool, tasks: Iterator[tuple[Any, ...]], processes: int, clock: Clock
) -> Iterator[Callable[[], Any]]:
    """For each task, a function that waits for its result."""
    futures = (pool.submit(*task) for task in tasks)
    window = deque(itertools.islice(futures, _AHEAD_PER_PROCESS * processes))
    while window:
        yield partial(window.popleft().result, clock.left_s())
        window += itertools.islice(futures, 1)


def job_to_row(job: WorkItem) -> list[Any]:
    variant = asdict(job.original) if isinstance(job.original, ZooModel) else None
    return [program_to_json(job.program), asdict(job.step), job.family, variant]


def job_from_row(row: list[Any]) -> WorkItem:
    program, step, family, variant = row
    return WorkItem(
        program_from_json(program), Step(**step), family, original=variant and ZooModel(**variant)
    )


def _prepare(folder: str, device: str, seed: int, number: int, part: Part) -> list[Any]:
    path = Path(folder, f"{number:05}-{part}.json.gz")
    with suppress(LcmError):
        return read_json(path, "round", MAX_BYTES)
    rows = [job_to_row(job) for job in Curriculum(spec_from_json(device), seed).jobs(number, part)]
    with suppress(LcmError):  # Without a cache it only takes longer to resume.
        write_atomically(path, gzip.compress(json.dumps(rows).encode(), 3))
    return rows


def _folder(plan: Curriculum) -> Path:
    """One for each plan and each set of the libraries that decide what it traces to."""
    versions = [lcm.__version__]
    for package in ("torch", "timm", "torchvision", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    digest = hashlib.blake2b(repr((plan, versions)).encode(), digest_size=6).hexdigest()
    return cache_dir() / "campaigns" / digest
