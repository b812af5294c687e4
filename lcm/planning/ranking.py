"""Rank candidates by predicted time, and measure only where that leaves the winner in doubt."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, overload

from lcm.cost import Cost, Estimate
from lcm.cost.fit import fit_clause
from lcm.errors import LcmError, first_line
from lcm.graph import Graph
from lcm.planning.arguments import ProgramLike, graph_for, split_options
from lcm.planning.output_check import CannotCheck, OutputChecker
from lcm.predictor import Predictor
from lcm.text import table
from lcm.units import duration, size

_CHUNK = 256


@dataclass(frozen=True)
class Candidate:
    key: Any
    """Its key in the mapping of candidates, or its position among them."""
    cost: Cost
    graph: Graph

    @property
    def time_ms(self) -> Estimate:
        assert self.cost.time_ms is not None
        return self.cost.time_ms


@dataclass(frozen=True, repr=False)
class Ranking(Sequence[Candidate]):
    """The candidates that are left, fastest first."""

    candidates: tuple[Candidate, ...]
    skipped: Mapping[Any, str]
    """Why each of the others was left out."""

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def contenders(self) -> tuple[Candidate, ...]:
        """The best, and those whose intervals overlap its own."""
        return tuple(c for c in self.candidates if c.time_ms.low <= self.best.time_ms.high)

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self.candidates[index]

    def __len__(self) -> int:
        return len(self.candidates)

    def __repr__(self) -> str:
        return f"<Ranking of {len(self)}: {self.best.key} leads with {duration(self.best.time_ms)}>"

    def __str__(self) -> str:
        rows = [("candidate", "source", "time", "peak memory")]
        rows += [
            (str(c.key), c.time_ms.source, duration(c.time_ms), size(c.cost.peak_memory_bytes)) for c in self
        ]
        return "\n".join(
            [table(rows, left=2), *(f"- skipped {key}: {why}" for key, why in self.skipped.items())]
        )


def rank(
    candidates: Mapping[Any, ProgramLike] | Iterable[ProgramLike],
    *,
    check_outputs: bool | float = False,
    **options: Any,
) -> Ranking:
    """Each candidate is a Graph, (model, args) or (model, args, kwargs). `options` are those of
    `lcm.predict`, or `predictor`.

    One that fails or does not fit is skipped, and it is an error if none is left. `check_outputs` runs each
    for real, and skips those that disagree with the first; a number sets the relative tolerance.
    """
    predictor, step = split_options(options)
    if isinstance(candidates, Graph | str) or not isinstance(candidates, Iterable):
        raise LcmError("rank takes a list or a dict of candidates.")
    checker = OutputChecker(check_outputs) if check_outputs is not False else None

    def prepare(program: ProgramLike) -> Graph:
        graph = graph_for(program, predictor.device, step)
        if checker:
            checker.check(program, graph.step.autocast)
        return graph

    keyed = candidates.items() if isinstance(candidates, Mapping) else enumerate(candidates)
    return rank_graphs(keyed, prepare, predictor)


def rank_graphs(
    keyed: Iterable[tuple[Hashable, Any]], prepare: Callable[[Any], Graph], predictor: Predictor
) -> Ranking:
    skipped: dict[Hashable, str] = {}
    left: list[Candidate] = []
    unmeasured = predictor.with_options(fallback="never")
    graphs = _prepared(keyed, prepare, skipped)
    while chunk := list(islice(graphs, _CHUNK)):
        costs = unmeasured.predict_many([graph for _, graph in chunk], errors="return")
        for (key, graph), cost in zip(chunk, costs, strict=True):
            if why := _why_skipped(cost):
                skipped[key] = why
            elif isinstance(cost, Cost):
                left.append(Candidate(key, cost, graph))
    if predictor.device.local and predictor.fallback != "never":
        left = _measure_contenders(left, predictor, skipped)
    if not left:
        whys = [f"{key}: {why.rstrip('.')}" for key, why in islice(skipped.items(), 3)]
        message = f"All {len(skipped)} candidates were skipped. {'; '.join(whys)}."
        raise LcmError(message if skipped else "There are no candidates.")
    return Ranking(tuple(sorted(left, key=lambda candidate: candidate.time_ms.value)), skipped)


def _prepared(
    keyed: Iterable[tuple[Hashable, Any]], prepare: Callable[[Any], Graph], skipped: dict[Hashable, str]
) -> Iterator[tuple[Hashable, Graph]]:
    for key, candidate in keyed:
        try:
            yield key, prepare(candidate)
        except CannotCheck:
            raise
        except LcmError as error:
            skipped[key] = str(error)


def _why_skipped(cost: Cost | Exception) -> str | None:
    if not isinstance(cost, Cost):
        return first_line(cost)
    if cost.time_ms is None:
        return "Its time is not known."
    if cost.headroom_bytes is not None and not cost.fits:
        return f"Its memory {fit_clause(cost.headroom_bytes)}."
    return None


def _measure_contenders(
    left: list[Candidate], predictor: Predictor, skipped: dict[Hashable, str]
) -> list[Candidate]:
    """Measure the fastest first. Each measurement narrows an interval, which may rule out the others."""
    deadline = time.monotonic() + predictor.budget_s
    by_index = dict(enumerate(left))
    waiting = set(by_index)
    while by_index and (budget_s := deadline - time.monotonic()) > 0:
        best = min(candidate.time_ms for candidate in by_index.values())
        rivals = {index for index, candidate in by_index.items() if candidate.time_ms.low <= best.high}
        if predictor.fallback == "always":
            rivals = set(by_index)
        elif len(rivals) == 1:
            break
        if not rivals & waiting:
            break
        index = min(sorted(rivals & waiting), key=lambda index: by_index[index].time_ms)
        waiting.remove(index)
        candidate = by_index[index]
        measurer = predictor.with_options(fallback="always", budget_s=budget_s)
        (cost,) = measurer.predict_many([candidate.graph], errors="return")
        if why := _why_skipped(cost):
            skipped[by_index.pop(index).key] = why
        elif isinstance(cost, Cost):
            by_index[index] = replace(candidate, cost=cost)
    return list(by_index.values())
