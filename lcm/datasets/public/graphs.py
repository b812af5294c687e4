"""The graphs of recipes: traced once, kept on disk, and shared between tables."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from lcm.datasets.public.recipe import Benchmark
from lcm.errors import LcmError
from lcm.files import read_json, write_atomically
from lcm.graph.op import to_json
from lcm.workloads.pool import Pool, ProcessLost

RECIPES_A_PROCESS = 40
"""Fewer are traced sooner than another process imports torch."""

Report = Callable[[int, int], None]
"""It is told how many are done, and of how many."""


class Outcome(NamedTuple):
    """What came of building and tracing a recipe."""

    parameters: int | None = None
    failure: str | None = None

    def save(self, folder: Path) -> None:
        write_atomically(folder / "outcome.json", to_json(self._asdict()))

    @classmethod
    def load(cls, folder: Path) -> "Outcome | None":
        try:
            return cls(**read_json(folder / "outcome.json", "outcome", 2**20))
        except (LcmError, TypeError):
            return None


def graph_path(folder: Path, batch: int) -> Path:
    return folder / f"batch-{batch}.json.gz"


def trace_missing(
    root: Path, wanted: Mapping[Benchmark, Collection[int]], jobs: int, report: Report
) -> dict[Benchmark, Outcome]:
    """Make sure of a graph under `root` for each recipe at each of its batch sizes, or of why there is none.

    Each graph is written as soon as it is traced, so an interrupted run resumes. Failures are tried again.
    """
    missing = [
        (recipe, sorted(batches)) for recipe, batches in wanted.items() if not _done(root, recipe, batches)
    ]
    jobs = min(jobs, len(missing) // RECIPES_A_PROCESS + 1)
    traced = _trace_in_pool(root, missing, jobs) if jobs > 1 else starmap(partial(_trace, root), missing)
    for done, _ in enumerate(traced, start=1):
        report(done, len(missing))
    return {recipe: Outcome.load(recipe.folder(root)) or Outcome(failure="lost") for recipe in wanted}


def _done(root: Path, recipe: Benchmark, batches: Collection[int]) -> bool:
    folder = recipe.folder(root)
    outcome = Outcome.load(folder)
    return bool(outcome and not outcome.failure) and all(
        graph_path(folder, size).exists() for size in batches
    )


def _trace_in_pool(root: Path, missing: list[tuple[Benchmark, list[int]]], jobs: int) -> Iterator[None]:
    with Pool(_trace_job, jobs) as pool:
        futures = [pool.submit(str(root.absolute()), asdict(recipe), batches) for recipe, batches in missing]
        for (recipe, _), future in zip(missing, futures, strict=True):
            try:
                future.result()
            except ProcessLost as loss:
                Outcome(failure=str(loss)).save(recipe.folder(root))
            yield


def _trace_job(root: str, fields: dict[str, Any], batches: list[int]) -> None:
    # A trace makes many objects and few cycles, and each full collection would walk through all of torch.
    gc.set_threshold(200_000)
    _trace(Path(root), Benchmark(**fields), batches)


def _trace(root: Path, recipe: Benchmark, batches: list[int]) -> None:
    from lcm.datasets.public.tracer import trace_recipe

    trace_recipe(root, recipe, batches)
