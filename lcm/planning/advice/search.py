"""`advise`: which changes are tried together, and which of the results are offered."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from lcm.analytic.collectives import Network
from lcm.cost import Estimate
from lcm.cost.fit import fit_clause
from lcm.errors import LcmError
from lcm.planning.advice.answer import Advice, AdviceOption, in_order
from lcm.planning.advice.batching import Batching, Batchings
from lcm.planning.advice.candidates import Candidates
from lcm.planning.advice.changes import COMPILE, CUDA_GRAPHS, Change
from lcm.planning.advice.fitting import Fitter
from lcm.planning.advice.gains import independent_speedup, is_gain, speedup
from lcm.planning.advice.ledger import Ledger
from lcm.planning.advice.subjects import Subject
from lcm.planning.advice.trials import Changes, Trial, Trials, affects, apart_from, joined
from lcm.planning.arguments import check_count, split_options
from lcm.planning.parallel.plan import MOST_DEVICES
from lcm.predictor import Predictor
from lcm.units import percent
from lcm.workloads.programs.calling import FLAGS

_COMPILING_SAVES = 0.3
"""At most this share of the memory."""


def advise(
    program: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_gpus: int = 8,
    network: Network | None = None,
    **options: Any,
) -> Advice:
    """The fastest ways to make a step fit or, if it fits, what would make it faster. Nothing is measured.

    `program` is a module, a function, a Graph, or a name such as "hf:config.json". `options` are those of
    `lcm.predict`, or `predictor`. A name also takes the command line's flags, as in ``batch=8``.
    """
    check_count("max_gpus", max_gpus, MOST_DEVICES)
    flags = {name: options.pop(name) for name in FLAGS if name in options and isinstance(program, str)}
    predictor, step = split_options({**options, "fallback": "never"})
    subject = Subject(program, args, kwargs, flags | step, predictor.device)
    return _Adviser(subject, predictor, max_gpus, network or Network()).advice()


class _Adviser:
    """A *family* is a set of changes that affect the results, such as autocast, or none. For each it finds
    the batching that fits, and then adds the changes that only save time."""

    def __init__(self, subject: Subject, predictor: Predictor, max_gpus: int, network: Network) -> None:
        self._subject, self._network = subject, network
        self._counts = sorted(
            {min(2**power, max_gpus) for power in range(1, max_gpus.bit_length() + 1)} - {1}
        )
        self._options: list[AdviceOption] = []
        self._left_out: dict[str, str] = {}
        self._trials = Trials(subject, predictor)
        self._base = self._trials.of(())
        self._candidates = Candidates(subject, self._base, self._leave_out)
        self._batchings = Batchings(subject, self._trials.size)
        self._fused = self._candidates.fused_optimizer()
        self._fitter = Fitter(self._trials, self._batchings, self._fused, self._leave_out)
        self._rivals: list[Trial] = []
        """The steps that leave the results the same. One that changes them has to be faster."""
        self._too_large: list[tuple[Changes, Ledger]] = []
        """The families that do not fit one device."""

    def advice(self) -> Advice:
        base = self._base
        if base.time_ms.value:
            tuned = self._same_results()
            ledger = self._fitter.ledger(tuned)
            self._other_results(tuned, ledger)
            if base.graph.step.train and base.predictor.device.kind == "cuda":
                self._several_gpus(tuned.changes, ledger)
            elif not self._rivals and base.predictor.device.kind == "cuda":
                self._leave_out(
                    "more GPUs", "For a language model, `lcm serving` splits inference over them."
                )
        if not (base.fits or self._options) and (nearest := self._nearest()):
            self._options.append(AdviceOption(nearest.changes, nearest.cost, nearest.runs))
        offered = {str(change) for option in self._options for change in option.changes}
        left_out = {name: why for name, why in self._left_out.items() if name not in offered}
        return Advice(base.cost, in_order(self._options), left_out, base.graph.step.train)

    def _same_results(self) -> Trial:
        """It returns the step with the kernels that the other families start from."""
        base, fitter, batchings = self._base, self._fitter, self._batchings
        chain = self._improved(base, self._candidates.faster_kernels(base))
        if self._fused and self._candidates.update_may_pay(chain[-1], self._fused):
            chain += self._improved(chain[-1], [self._fused])[1:]
        tuned = chain[-1]
        ledger, ways = fitter.ledger(tuned), batchings.choices()
        if batchings.fixed and (not base.fits or self._subject.model is None):
            self._leave_out("a smaller microbatch", batchings.fixed)
        if base.fits:
            better = ways[: ways.index(batchings.own)]
            if other := fitter.fitted(tuned.changes, ledger, better):
                chain += [other] * self._gains(tuned, other)
            self._rivals = self._finished(chain[-1])
            self._offer([*chain[1:], *self._rivals[1:]])
            for alone in self._finished(base)[1:]:
                self._offer([alone])
            return chain[-1]

        found = []
        for switch in (False, True):
            # Checkpointing is worth its time only for a larger microbatch.
            least = max((fitter.batching_of(trial).size for trial in found), default=0)
            own = [way for way in ways if way.checkpointing == switch and way.size > least]
            found += filter(None, [fitter.fitted(tuned.changes, ledger, own)])
        for trial in found or [tuned]:
            self._offer(finished := self._finished(trial))
            self._rivals += [each for each in finished if each.fits and not affects(each.changes)]
        if not self._rivals:
            self._too_large.append((tuned.changes, ledger))
        return tuned

    def _other_results(self, tuned: Trial, ledger: Ledger) -> None:
        candidates, trains = self._candidates, tuned.graph.step.train
        ways = self._batchings.choices()
        if self._base.fits:  # Whether a larger microbatch pays has been weighed.
            own = self._fitter.batching_of(tuned)
            ways = [
                way
                for way in ways
                if way == own or (way.size <= own.size and not self._batchings.effect_of(way))
            ]

        def family(*more: Change | None, without: str = "") -> Trial | None:
            made = tuple(filter(None, more))
            guessed = reduce(lambda old, change: change.guess(old), made, ledger)
            return self._family(apart_from(tuned.changes, without), made, guessed, ways)

        if padding := candidates.padding(tuned):
            family(padding)
        if tf32 := candidates.tf32():
            family(tf32)
        autocast, half = candidates.autocast(), candidates.half_weights()
        mixed = family(autocast) if autocast else min(self._rivals, key=self._is_cramped, default=None)
        halved = family(half) if half else None
        if not trains:
            for quantization in candidates.quantizations():
                family(half, quantization)
            return

        if narrow := candidates.optimizer_in_8_bits(halved=False):
            if not self._is_cramped(mixed):
                self._leave_out(narrow, "It saves memory, which the step is not short of.")
            elif not family(autocast, narrow) and half and self._is_cramped(halved):
                family(half, candidates.optimizer_in_8_bits(halved=True))
        lora, frozen = candidates.lora(), candidates.half_weights(frozen=True)
        if lora or candidates.is_adapted:
            adapted = family(frozen, lora, without="optimizer") if lora else halved or mixed
            for quantization in candidates.quantizations():
                if self._is_cramped(adapted):
                    family(frozen, lora, quantization, without="optimizer")
                else:
                    self._leave_out(quantization, "QLoRA saves memory, which LoRA is not short of.")

    def _family(self, kept: Changes, made: Changes, ledger: Ledger, ways: Sequence[Batching]) -> Trial | None:
        if (trial := self._fitter.fitted(joined(kept, *made), ledger, ways)) is None:
            self._leave_out(" ".join(map(str, made)), "No microbatch fits with it on one device.")
            self._too_large.append((joined(kept, *made), ledger))
            return None
        chain = [trial]
        if made[-1].topic == "precision":  # The matrix units favour other kernels, layouts and sizes.
            if not made[-1].flags.get("tf32"):
                chain = self._improved(trial, self._candidates.faster_kernels(trial))
            chain += self._improved(chain[-1], filter(None, [self._candidates.padding(chain[-1])]))[1:]
        self._offer([*chain, *self._finished(chain[-1])[1:]], " ".join(map(str, made)))
        return trial

    def _several_gpus(self, kept: Changes, ledger: Ledger) -> None:
        if not self._counts:
            return
        found = self._spread(kept, ledger)
        if not any(option.fits for option in self._options) or not (found or self._rivals):
            for made, guessed in self._too_large:
                if (
                    affects(made)
                    and made[-1].flags.keys().isdisjoint(["tf32", "pad"])
                    and self._spread(made, guessed)
                ):
                    break

    def _spread(self, made: Changes, ledger: Ledger) -> bool:
        """Offer the fewest devices that fit the step, and are faster than one."""
        why = f"No plan for up to {self._counts[-1]:,} fits."
        rival = min(
            (t.time_ms for t in self._rivals if t.graph.step.compile == self._base.graph.step.compile),
            default=None,
        )
        try:
            for option in self._fitter.spread(made, ledger, self._counts, self._network):
                if rival is None or _is_clear(
                    rival, option.time_ms, independent_speedup(rival, option.time_ms)
                ):
                    gain = (
                        independent_speedup(self._base.time_ms, option.time_ms) if self._base.fits else None
                    )
                    self._options.append(replace(option, speedup=gain))
                    return True
                why = f"On {option.gpus:,}, {_verdict(rival.value / option.time_ms.value).lower()}"
        except LcmError as error:
            why = str(error)
        self._leave_out("more GPUs" + " with the same training" * (not self._rivals), why)
        return False

    def _improved(self, trial: Trial, candidates: Iterable[Change]) -> list[Trial]:
        """`trial`, and then each step that one more of the changes makes faster."""
        chain = [trial]
        for change in candidates:
            try:
                changed = self._trials.of(joined(chain[-1].changes, change))
            except LcmError as error:
                self._leave_out(change, str(error))
                continue
            changed = self._fitter.with_room(changed)
            is_leaner = change.topic == "attention" and _peak(changed) < 0.9 * _peak(chain[-1])
            chain += [changed] * ((is_leaner and not trial.fits) or self._gains(chain[-1], changed))
        return chain

    def _finished(self, trial: Trial) -> list[Trial]:
        """The same for the changes that need no new trace."""
        if not trial.fits and (1 - _COMPILING_SAVES) * _peak(trial) > self._fitter.room_bytes:
            return [trial]
        syncs, step = self._candidates.without_syncs(trial.graph), trial.graph.step
        modes = [] if step.compile else [COMPILE]
        if trial.predictor.device.kind == "cuda" and step.compile in (False, True):
            host_ms, device_ms = trial.cost.host_time_ms, trial.cost.device_time_ms
            if host_ms and device_ms and 2 * host_ms.high > device_ms.value:
                modes.append(CUDA_GRAPHS)
            else:
                self._leave_out(CUDA_GRAPHS, "CUDA graphs spare the host, and here the GPU sets the pace.")
        chain = self._improved(trial, [syncs] if syncs else [])
        for mode in modes:
            compiled = self._fitter.with_room(self._trials.of(joined(chain[-1].changes, mode)))
            if syncs and syncs not in compiled.changes:  # A sync also cuts the compiled code in two.
                compiled = self._improved(compiled, [syncs])[-1]
            chain += [compiled] * ((compiled.fits and not chain[-1].fits) or self._gains(chain[-1], compiled))
        return chain

    def _gains(self, before: Trial, after: Trial) -> bool:
        added = " ".join(str(change) for change in after.changes if change not in before.changes)
        if before.fits and not after.fits:
            assert after.cost.headroom_bytes is not None
            self._leave_out(added, f"The step then {fit_clause(after.cost.headroom_bytes)}.")
            return False
        if not is_gain(ratio := speedup(before, after)):
            self._leave_out(added, _verdict(ratio.value))
        return is_gain(ratio)

    def _offer(self, chain: Sequence[Trial], name: str = "") -> None:
        """Offer each that is clearly faster than the one before. `name` is that of their family."""
        last = self._base
        for trial in chain:
            if not trial.fits or any(
                set(map(str, o.changes)) == set(map(str, trial.changes)) for o in self._options
            ):
                last = trial if trial.fits else last
                continue
            if last.fits:
                added = " ".join(str(change) for change in trial.changes if change not in last.changes)
                ratio = speedup(last, trial)
                if name and last is self._base:
                    added, rival = name, self._rival_of(trial)
                    if not is_gain(over_rival := speedup(rival, trial)):
                        self._leave_out(name, _verdict(over_rival.value))
                        continue
                if not _is_clear(last.time_ms, trial.time_ms, ratio):
                    self._leave_out(added, _verdict(ratio.value))
                    continue
            gain = speedup(self._base, trial) if self._base.fits else None
            self._options.append(AdviceOption(trial.changes, trial.cost, trial.runs, gain))
            last = trial

    def _rival_of(self, trial: Trial) -> Trial:
        is_finished = trial.changes != apart_from(trial.changes, "compile", "syncs")
        return self._rivals[-1 if is_finished else 0]

    def _is_cramped(self, trial: Trial | None) -> bool:
        """Whether more memory would make it fit or save it time."""
        if trial is None:
            return True
        way = self._fitter.batching_of(trial)
        return way.checkpointing or (way.size < self._batchings.samples and trial.cost.bound == "host")

    def _nearest(self) -> Trial | None:
        """The leanest of the families, at its leanest batching."""
        if not self._fitter.misses and self._too_large:
            made, _ = min(self._too_large, key=lambda family: family[1].peak_bytes(1, True, True))
            way = min(self._batchings.choices(), key=lambda way: (way.size, not way.checkpointing))
            try:
                self._fitter.misses.append(self._trials.of(joined(made, *self._batchings.changes(way))))
            except LcmError as error:
                self._leave_out(" ".join(map(str, made)), str(error))
        return min((trial for trial in self._fitter.misses if trial.changes), key=_peak, default=None)

    def _leave_out(self, change: object, why: str) -> None:
        if name := str(change):
            self._left_out.setdefault(name, why)


def _is_clear(before_ms: Estimate, after_ms: Estimate, ratio: Estimate) -> bool:
    """An option's own time must also lie below the interval of the step that it improves."""
    return is_gain(ratio) and after_ms.value < before_ms.low


def _verdict(ratio: float) -> str:
    if abs(ratio - 1) < 0.01:
        return "It takes the same time."
    if ratio < 1:
        return f"It is predicted to take {percent(1 / ratio - 1)} more time."
    return f"It is predicted to save {percent(1 - 1 / ratio)} of the time, which is within the error."


def _peak(trial: Trial) -> float:
    assert trial.cost.peak_memory_bytes is not None
    return trial.cost.peak_memory_bytes.value
