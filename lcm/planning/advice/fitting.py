"""For a set of changes, the fastest batching that fits: on one device, or on the fewest that will do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lcm.analytic.collectives import Network
from lcm.analytic.memory import context_bytes
from lcm.errors import LcmError
from lcm.planning.advice import changes
from lcm.planning.advice.answer import AdviceOption
from lcm.planning.advice.batching import Batching, Batchings
from lcm.planning.advice.changes import Change
from lcm.planning.advice.ledger import Ledger, ledger_of
from lcm.planning.advice.trials import Changes, Trial, Trials, affects, apart_from, joined
from lcm.planning.parallel.plan import Plan
from lcm.planning.parallel.planner import Planner
from lcm.planning.parallel.search import replica_kinds

_MOST_TRACES = 3
"""For one set of changes. The ledger is corrected by each, so the first or the second is mostly right."""
_DOUBT = 1.15
"""How far off a ledger may be that no trace has corrected."""
_GAPS = 1.03
"""What the allocator and the workspaces add to the tensors."""


class Fitter:
    def __init__(
        self,
        trials: Trials,
        batchings: Batchings,
        fused: Change | None,
        leave_out: Callable[[object, str], None],
    ) -> None:
        """`fused` is added wherever the optimizer's temporaries are all that is in the way."""
        self._trials, self._batchings, self._fused, self._leave_out = trials, batchings, fused, leave_out
        base = trials.of(())
        assert base.cost.capacity_bytes is not None
        self._trains = base.graph.step.train
        self.room_bytes = (base.cost.capacity_bytes - context_bytes(base.predictor.device)) / _GAPS

    def ledger(self, trial: Trial) -> Ledger:
        return ledger_of(trial.graph, *self.batching_of(trial))

    def batching_of(self, trial: Trial) -> Batching:
        switched = any(change.topic == "checkpointing" for change in trial.changes)
        return Batching(self._trials.size_of(trial.changes), self._batchings.own.checkpointing != switched)

    def fitted(self, made: Changes, ledger: Ledger, ways: Sequence[Batching]) -> Trial | None:
        """The first of `ways` that fits. If the GPU sets the pace, the microbatch need not be the largest."""
        made, best = apart_from(made, "batch", "checkpointing", "allocator"), None
        for attempt in range(_MOST_TRACES):
            lean = self._lean(made, ledger)
            if (way := self._likely(lean, ways, is_guess=not attempt and affects(made))) is None:
                break
            made = self._fused_if_needed(made, ledger, way)
            try:
                trial = self.with_room(self._trials.of(joined(made, *self._batchings.changes(way))))
            except LcmError as error:
                if not (ways := self._after_failure(made, way, ways, error)):
                    break
                continue
            ledger, at = self.ledger(trial), ways.index(way)
            if trial.fits:
                best, ways = trial, ways[:at]
                ways = [w for w in ways if w.checkpointing != way.checkpointing or trial.cost.bound == "host"]
            else:
                ways = [w for w in ways[at + 1 :] if self._peak(ledger, w) < self._peak(ledger, way)]
        return best

    def _likely(self, ledger: Ledger, ways: Sequence[Batching], is_guess: bool) -> Batching | None:
        """A guess leaves a margin where that costs only a smaller microbatch, and else gets the doubt."""
        peaks = {way: self._peak(ledger, way) / self.room_bytes for way in ways}
        first = next((way for way in ways if peaks[way] <= 1), None)
        if first and is_guess and first != self._batchings.own and not self._batchings.effect:
            alike = (way for way in ways if way.checkpointing == first.checkpointing)
            return next((way for way in alike if peaks[way] * _DOUBT <= 1), first)
        if first is None and ways and min(peaks.values()) <= (_DOUBT if is_guess else _GAPS):
            return min(ways, key=peaks.__getitem__)
        return first

    def _after_failure(
        self, made: Changes, way: Batching, ways: Sequence[Batching], error: LcmError
    ) -> list[Batching]:
        """The ways that are left, once the change to blame is named. It raises if that is among `made`."""
        self._trials.of(made)
        resized = way._replace(checkpointing=self._batchings.own.checkpointing)
        if not self._can_trace(joined(made, *self._batchings.changes(resized))):
            blamed = self._batchings.changes(resized)
            left = [other for other in ways if other.size == self._batchings.own.size]
        else:
            blamed = apart_from(self._batchings.changes(way), "batch")
            left = [other for other in ways if other.checkpointing != way.checkpointing]
        self._leave_out(blamed, str(error))
        return left

    def with_room(self, trial: Trial) -> Trial:
        """With expandable segments, if it is only the allocator's gaps that do not fit."""
        predictor = trial.predictor
        may_help = predictor.device.kind == "cuda" and not predictor.expandable_segments
        if trial.fits or not may_help or trial.peak_bytes > _GAPS * self.room_bytes:
            return trial
        expanded = self._trials.of(joined(trial.changes, changes.EXPANDABLE))
        return expanded if expanded.fits else trial

    def spread(
        self, made: Changes, ledger: Ledger, counts: Sequence[int], largest: int, network: Network
    ) -> Iterator[AdviceOption]:
        """For each count of devices that it fits, the fastest plan with a microbatch up to `largest`."""
        made = apart_from(made, "batch", "checkpointing", "allocator")
        lean, own = self._lean(made, ledger), self._batchings.own
        planners: dict[int, Planner] = {}
        for count in counts:
            ways = [way for way in self._batchings.choices(count) if way.size <= largest]
            peaks = {way: _GAPS * self._peak(lean, way, count) for way in ways}
            likely = [way for way in ways if peaks[way] <= self.room_bytes]
            if self._trials.of(()).fits:  # A tight fit is then not worth a trace that may be in vain.
                likely = [way for way in likely if _DOUBT * peaks[way] <= self.room_bytes] or likely
            likely[1:] = [way for way in likely if _DOUBT * peaks[way] <= peaks[likely[0]]][:1]
            # A pipeline or a tensor group splits the activations too, which the ledger leaves whole.
            if not likely and count == counts[-1] and lean.peak_bytes(0, True, True, count) < self.room_bytes:
                likely = [min(ways, key=peaks.__getitem__)]
            for way in likely:
                every = self._fused_if_needed(made, ledger, way, count)
                trial = self._trials.of(joined(every, *self._batchings.changes(way, accumulates=False)))
                if id(trial.graph) not in planners:
                    planners[id(trial.graph)] = Planner(trial.graph, trial.predictor, network)
                shown = apart_from(trial.changes, "batch") if way.size == own.size else trial.changes
                if option := self._planned(shown, planners[id(trial.graph)], way, count):
                    yield option
                    break

    def _planned(self, made: Changes, planner: Planner, way: Batching, count: int) -> AdviceOption | None:
        """Replicas alone take the least change to a script, so they are tried first."""
        kinds, batches = replica_kinds(None, None, None)[:2], self._batchings.samples // way.size
        each = -(-batches // count)
        replicas = [replace(kind, data=count, microbatches=each) for kind in kinds]
        grown = f"A step takes {each * count * way.size:,} samples, not {self._batchings.samples:,}."
        attempts: list[tuple[Iterator[Plan] | list[Plan], str | None]] = [
            ([] if batches % count else replicas, None),
            (planner.plans(count, batches, kinds), None),
            (replicas if batches % count and not self._trials.of(()).fits else [], grown),
        ]
        for plans, effect in attempts:
            if costs := [cost for cost in map(planner.cost, plans) if cost.fits]:
                cost = min(costs, key=lambda cost: cost.time_ms)
                return AdviceOption(
                    (
                        *made,
                        changes.several_gpus(
                            cost.plan, self._batchings.samples > self._batchings.own.size, effect
                        ),
                    ),
                    cost,
                )
        return None

    def _lean(self, made: Changes, ledger: Ledger) -> Ledger:
        may_fuse = self._fused and made == apart_from(made, "optimizer")
        return self._fused.guess(ledger) if self._fused and may_fuse else ledger

    def _fused_if_needed(self, made: Changes, ledger: Ledger, way: Batching, devices: int = 1) -> Changes:
        without, fused = (self._peak(each, way, devices) for each in (ledger, self._lean(made, ledger)))
        is_needed = without > max(self.room_bytes / _GAPS, fused)
        return joined(made, self._fused) if self._fused and is_needed else made

    def _peak(self, ledger: Ledger, way: Batching, devices: int = 1) -> float:
        accumulates = self._trains and self._batchings.samples > way.size * devices
        return ledger.peak_bytes(*way, accumulates, devices)

    def _can_trace(self, made: Changes) -> bool:
        try:
            self._trials.of(made)
        except LcmError:
            return False
        return True
