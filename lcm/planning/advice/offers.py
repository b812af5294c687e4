"""What is offered and what is left out. A gain that is within the error is left out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lcm.cost import Estimate
from lcm.cost.fit import fit_clause
from lcm.planning.advice.answer import Advice, AdviceOption
from lcm.planning.advice.gains import independent_speedup, is_gain, speedup
from lcm.planning.advice.trials import Trial, apart_from
from lcm.units import percent, significant


class Offers:
    def __init__(self, base: Trial) -> None:
        self._base = base
        self.options: list[AdviceOption] = []
        self._left_out: dict[str, str] = {}

    def advice(self) -> Advice:
        ordered = sorted(self.options, key=lambda o: (not o.same_training, o.gpus, o.time_ms.value))
        offered = {str(change) for option in ordered if option.fits for change in option.changes}
        left_out = {name: why for name, why in self._left_out.items() if name not in offered}
        return Advice(self._base.cost, tuple(ordered), left_out, self._base.graph.step.train)

    def leave_out(self, what: object, why: str, replaces: bool = False) -> None:
        """`what` is a name, a change or a tuple of them. As a rule the first reason for it stands."""
        name = " ".join(map(str, what)) if isinstance(what, tuple) else str(what)
        if name and (replaces or name not in self._left_out):
            self._left_out[name] = why

    def is_better(self, before: Trial, after: Trial) -> bool:
        """Whether the changes that `after` adds are worth making along with the others."""
        if before.fits and not after.fits:
            assert after.cost.headroom_bytes is not None
            self.leave_out(_added(before, after), f"The step then {fit_clause(after.cost.headroom_bytes)}.")
            return False
        if not is_gain(ratio := speedup(before, after)):
            self.leave_out(_added(before, after), _verdict(ratio))
        return is_gain(ratio)

    def offer(
        self, chain: Iterable[Trial], rivals: Sequence[Trial] = (), own: tuple[object, ...] = ()
    ) -> None:
        """Offer each trial that fits and is clearly faster than the last one that it adds changes to.

        The first must also beat `rivals`, which change less. `own` is what it changes beyond them.
        """
        shown = [self._base]
        for trial in (trial for trial in chain if trial.fits):
            last = next(each for each in reversed(shown) if not _added(trial, each))
            if all(set(map(str, each.changes)) != set(map(str, trial.changes)) for each in self.options):
                is_first = last is self._base
                if is_first and rivals and not self._beats(rivals, trial, own):
                    continue
                if last.fits and not _is_clear(last.time_ms, trial.time_ms, ratio := speedup(last, trial)):
                    self.leave_out((is_first and own) or _added(last, trial), _verdict(ratio))
                    continue
                gain = speedup(self._base, trial) if self._base.fits else None
                self.options.append(AdviceOption(trial.changes, trial.cost, trial.runs, gain))
            shown.append(trial)

    def offer_plan(self, plans: Iterable[AdviceOption], rival: Trial | None) -> bool:
        """Offer the first plan that is clearly faster than `rival`, the same step on one device."""
        why = None
        for option in plans:
            ratio = rival and independent_speedup(rival.time_ms, option.time_ms)
            if not (rival and ratio) or _is_clear(rival.time_ms, option.time_ms, ratio):
                gain = independent_speedup(self._base.time_ms, option.time_ms) if self._base.fits else None
                self.options.append(replace(option, speedup=gain))
                return True
            why = f"On {option.gpus:,}, {_verdict(ratio).lower()}"
        if why:
            self.leave_out("more GPUs", why)
        return False

    def _beats(self, rivals: Sequence[Trial], trial: Trial, own: tuple[object, ...]) -> bool:
        """An eager step need not beat a compiled one."""
        alike = [each for each in rivals if trial.is_finished or not each.is_finished]
        rival = min(alike or rivals, key=lambda each: each.time_ms)
        ratio = speedup(rival, trial)
        if not (beats := _is_clear(rival.time_ms, trial.time_ms, ratio)):
            beside = f"Compared with the best milder option, {_verdict(ratio).lower()}"
            self.leave_out(own, beside if rival.changes else _verdict(ratio), replaces=trial.is_finished)
        return beats


def _added(before: Trial, after: Trial) -> tuple[object, ...]:
    return tuple(change for change in apart_from(after.changes, "allocator") if change not in before.changes)


def _is_clear(before_ms: Estimate, after_ms: Estimate, ratio: Estimate) -> bool:
    """An option's time must also lie below the whole interval of the step that it improves."""
    return is_gain(ratio) and after_ms.value < before_ms.low


def _verdict(ratio: Estimate) -> str:
    if abs(ratio.value - 1) < 0.01:
        return "It takes the same time."
    if ratio.value < 0.5:
        return f"It takes {significant(1 / ratio.value, 2)} times as long."
    if ratio.value < 1:
        return f"It takes {percent(1 / ratio.value - 1)} longer."
    return f"It would save {percent(1 - 1 / ratio.value)}, which is within the error."
