"""Measurements that a device's profiler gives: the kernels of a step, and those of many ops alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count

from lcm.graph import Graph, kinds
from lcm.profiling.backend import Backend, Workload
from lcm.profiling.kineto import Profile, op_range, run_range
from lcm.profiling.record import NO_OP, Failure, Measurement
from lcm.profiling.sampling import Sampling, noise_flags
from lcm.profiling.traces.alignment import align, plain_name, working_names
from lcm.profiling.traces.attribution import Event, as_kernels, attribute, busy_us, union_ms

NO_PROFILER = Failure("refused", "The profiler (CUPTI) is refused here.")
_NO_KERNELS = Failure("error", "The profiler has no whole record of its kernels.")

STEP_RUNS = 3
_LONG_STEP_OPS = 2000
"""Reading the events of a longer step takes seconds, so it is profiled once."""
_LEAST_CALLS, _MOST_CALLS = 3, 7


def profile_step(backend: Backend, work: Workload, graph: Graph, *, live: bool) -> Measurement | None:
    """The kernels of one run, and its ops' times. None if the device has no profiler.

    The ops of a `live` program also get their workspaces, and their shares of the host's time in its ops.
    """

    def run_all() -> None:
        for number in range(STEP_RUNS if len(graph) <= _LONG_STEP_OPS else 1):
            work.reset()
            backend.synchronize()
            with run_range(number):
                work.run(op_range)

    if (profile := backend.profile(run_all, operators=live and not graph.step.compile)) is None:
        return None
    runs = [profile.during(number) for number in profile.runs]
    lost = [attribute([*run.runs.values()], run.calls, run.activities).lost[0] for run in runs]
    whole = [run for run, missing in zip(runs, lost, strict=True) if missing == min(lost)]
    run = sorted(whole, key=lambda run: union_ms(run.activities))[(len(whole) - 1) // 2]
    step = _live_step(run, graph) if run.operators else _labelled(run, dict(run.marks), graph)
    note = f"The profiler lost the records of {min(lost):,} kernels, so the device's time is too short."
    return replace(step, notes=(note,) if min(lost) else ())


def profile_calls(
    backend: Backend, calls: Iterable[Callable[[], object]], sampling: Sampling, budget_ms: float
) -> list[Measurement | Failure] | None:
    """Each call alone, all under one start of the profiler. None if the device has none."""
    numbers = count()
    runs_by_call: list[list[int]] = []

    def repeat(call: Callable[[], object]) -> list[int]:
        for _ in range(sampling.warmup or 1):
            call()
        backend.synchronize()
        runs: list[int] = []
        end_ms = backend.clock_ms() + budget_ms
        while len(runs) < (
            sampling.repeats or (_MOST_CALLS if backend.clock_ms() < end_ms else _LEAST_CALLS)
        ):
            runs.append(next(numbers))
            start_ms = backend.clock_ms()
            with run_range(runs[-1]):
                call()
            backend.synchronize()
            backend.rest(backend.clock_ms() - start_ms)
        return runs

    backend.settle()
    if (profile := backend.profile(lambda: runs_by_call.extend(map(repeat, calls)))) is None:
        return None
    found = attribute([run for _, run in sorted(profile.runs.items())], profile.calls, profile.activities)
    return [
        _alone([found.owned[run] for run in runs if found.owned[run] and not found.lost[run]], len(runs))
        for runs in runs_by_call
    ]


def _alone(runs: Sequence[list[Event]], wanted: int) -> Measurement | Failure:
    if 2 * len(runs) <= wanted:
        return _NO_KERNELS
    middle = sorted(runs, key=union_ms)[(len(runs) - 1) // 2]
    samples_ms = tuple(round(union_ms(run), 6) for run in runs)
    kernels = as_kernels([(0, activity) for activity in middle], busy_us(middle))
    return Measurement(samples_ms, flags=noise_flags(samples_ms), kernels=kernels)


def _labelled(run: Profile, spans: dict[int, Event], graph: Graph) -> Measurement:
    """`spans` says when the host issued each node. A compiled step has none."""
    found = attribute(list(spans.values()), run.calls, run.activities)
    launched = [(op_id, each) for op_id, owned in zip(spans, found.owned, strict=True) for each in owned]
    launched += [(NO_OP, each) for each in found.unattributed]
    kernels = as_kernels(launched, busy_us([activity for _, activity in launched]))
    times_ms = {op_id: 0.0 for op_id, lost in zip(spans, found.lost, strict=True) if not lost}
    for kernel in kernels:
        if kernel.op in times_ms:
            times_ms[kernel.op] = round(times_ms[kernel.op] + kernel.busy_ms, 6)
    op_times_ms = tuple(
        times_ms.get(op_id, 0.0 if kinds.is_free(node.op) else None) for op_id, node in enumerate(graph.nodes)
    )
    return Measurement(op_times_ms=op_times_ms if spans else (), kernels=kernels)


def _live_step(run: Profile, graph: Graph) -> Measurement:
    """The profiler also lists the composites around an op, and the ops inside it."""
    names = working_names(graph)
    calls = _outermost(event for event in run.operators if plain_name(event.name) in names)
    pairs = align(graph, [(call.name, call.args["shape"]) for call in calls])
    spans = {op_id: calls[index] for op_id, index in pairs.items()}
    workspaces = dict(zip(spans, run.workspace_bytes(list(spans.values())), strict=True))
    host_ms = {op_id: span.duration_us / 1e3 for op_id, span in spans.items()}
    return replace(
        _labelled(run, spans, graph),
        host_time_ms=sum(event.duration_us for event in _outermost(run.operators)) / 1e3,
        op_host_times_ms=tuple(map(host_ms.get, range(len(graph)))),
        op_workspace_bytes=tuple(map(workspaces.get, range(len(graph)))),
    )


def _outermost(events: Iterable[Event]) -> list[Event]:
    found: list[Event] = []
    for event in sorted(events, key=lambda event: (event.start_us, -event.duration_us)):
        if not found or event.start_us + event.duration_us / 2 > found[-1].end_us:
            found.append(event)
    return found
