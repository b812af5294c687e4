"""Predicting the program with some changes made."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lcm.cost import Cost, Estimate
from lcm.errors import LcmError
from lcm.graph import Graph
from lcm.model.forecast import Forecast
from lcm.planning.advice.changes import NO_SYNCS, Change
from lcm.planning.advice.subjects import Subject
from lcm.predictor import Predictor
from lcm.predictor.predictor import cost_and_forecast

_UNTRACED = ("compile", "compile_mode", "tf32", "expandable_segments", NO_SYNCS)
"""These leave the ops alone, so trials that differ only in them share a trace."""

Changes = tuple[Change, ...]


def joined(changes: Changes, *more: Change) -> Changes:
    """A change replaces an earlier one of its topic."""
    return tuple({change.topic: change for change in (*changes, *more)}.values())


def apart_from(changes: Changes, *topics: str) -> Changes:
    return tuple(change for change in changes if change.topic not in topics)


def affects(changes: Changes) -> bool:
    """Whether they change the training or the results."""
    return any(change.effect for change in changes)


def flags_of(changes: Changes) -> dict[str, Any]:
    return {name: value for change in changes for name, value in change.flags.items()}


@dataclass(frozen=True)
class Trial:
    changes: Changes
    graph: Graph
    cost: Cost
    forecast: Forecast
    predictor: Predictor
    runs: int
    """How often it must run for the samples of the step that was asked about."""

    @property
    def time_ms(self) -> Estimate:
        assert self.cost.time_ms is not None
        return self.cost.time_ms * self.runs

    @property
    def fits(self) -> bool:
        return bool(self.cost.fits)

    @property
    def peak_bytes(self) -> float:
        assert self.cost.peak_memory_bytes is not None
        return self.cost.peak_memory_bytes.value

    @property
    def is_finished(self) -> bool:
        """Whether it has any of the changes that come last."""
        return self.changes != apart_from(self.changes, "compile", "syncs")


class Trials:
    """Tracing is most of the time, so nothing is traced or predicted twice."""

    def __init__(self, subject: Subject, predictor: Predictor) -> None:
        self._subject, self._predictor = subject, predictor
        self._graphs: dict[frozenset[Any], Graph | LcmError] = {frozenset(): subject.graph}
        self._trials: dict[frozenset[Any], Trial] = {}
        own = subject.flags.get(subject.size_flag or "")
        self.size: int = own or subject.graph.batch_size or 1
        """The samples of one microbatch, as the program is."""

    def of(self, changes: Changes) -> Trial:
        flags = flags_of(changes)
        if (key := frozenset(flags.items())) not in self._trials:
            graph = _with_settings(self._traced(flags), flags)
            predictor = self._predictor
            if flags.get("expandable_segments"):
                predictor = predictor.with_options(expandable_segments=True)
            runs = 1 if graph.step.train else self.size // self.size_of(changes)
            self._trials[key] = Trial(changes, graph, *cost_and_forecast(predictor, graph), predictor, runs)
        return replace(self._trials[key], changes=changes)

    def size_of(self, changes: Changes) -> int:
        return flags_of(changes).get(self._subject.size_flag or "", self.size)

    def _traced(self, flags: Mapping[str, Any]) -> Graph:
        subject = self._subject
        own = {"microbatches": 1, subject.size_flag: self.size} | {
            k: v for k, v in subject.flags.items() if v
        }
        changed = {k: v for k, v in flags.items() if k not in _UNTRACED and (v or None) != own.get(k)}
        if (key := frozenset(changed.items())) not in self._graphs:
            try:
                self._graphs[key] = self._checked(subject.trace(changed), changed)
            except LcmError as error:
                self._graphs[key] = error
        if isinstance(graph := self._graphs[key], LcmError):
            raise graph
        return graph

    def _checked(self, graph: Graph, changed: Mapping[str, Any]) -> Graph:
        """A function may mean something else by `batch`, or ignore it."""
        size, before = changed.get(self._subject.size_flag or ""), self._subject.graph.batch_size
        if size and before and graph.batch_size != before * size / self.size:
            raise LcmError("The first dimension of its inputs does not follow the batch.")
        return graph


def _with_settings(graph: Graph, flags: Mapping[str, Any]) -> Graph:
    step = replace(
        graph.step,
        compile=flags.get("compile_mode") or flags.get("compile") or graph.step.compile,
        matmul_tf32=flags.get("tf32") or graph.step.matmul_tf32,
    )
    if waits := flags.get(NO_SYNCS):
        nodes = (n._replace(sync=False) if n.sync and (n.module, n.name) in waits else n for n in graph.nodes)
        return replace(graph, step=step, nodes=tuple(nodes))
    return graph if step == graph.step else replace(graph, step=step)
