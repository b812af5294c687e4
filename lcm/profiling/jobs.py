"""One piece of measuring, done by a backend in whichever process calls `perform`."""

import json
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Literal

import torch

from lcm.cost.units import size
from lcm.errors import LcmError, first_line
from lcm.graph import Graph, Op, Step, kinds
from lcm.graph.graph import graph_of
from lcm.profiling.backends.backend import Backend, Stopwatch, Workload
from lcm.profiling.executor.runner import Replay
from lcm.profiling.kernels import NO_PROFILER, STEP_RUNS, profile_calls, profile_step
from lcm.profiling.live import Builder
from lcm.profiling.sampling import PROBE_S, Sample, Sampling, Timer
from lcm.profiling.settings import torch_settings
from lcm.store.record import (
    CONTENDED,
    THROTTLED,
    Failure,
    Measurement,
    Outcome,
    program_from_json,
    program_to_json,
)

Live = Callable[[Graph, torch.device], Workload]
"""Makes the program's own step on a device."""

_OP_BUDGET_MS, _STEP_BUDGET_MS = 15.0, 500.0
_OP_SAMPLE_MS, _STEP_SAMPLE_MS = 0.4, 2.0
"""Short work runs several times in one sample, so that the bookkeeping between samples does not show."""
_MOST_RUNS = 32
_FREE_SHARE = 0.9
"""Of the memory that is free, a worker takes this much at most."""
_ROOMY_SHARE = 0.8
"""If less of the device's memory is free, running out of it says nothing about the work."""


@dataclass(frozen=True)
class Job:
    task: Literal["op", "step", "kernels", "batch", "check", "load", "warm"]
    """To time an op alone or a whole step, or to profile a step or an op among others. The rest prepare for
    those: they check that the device is idle, build the program, or build it and run it once."""
    program: Op | Graph
    step: Step
    sampling: Sampling
    threads: int
    device_bytes: int
    memory_limit_bytes: int | None = None
    refuse_busy: bool = True
    time_left_s: float = math.inf
    builder: Builder | None = None
    """The program to run in place of the graph that was traced from it."""

    def to_json(self) -> str:
        plain = {"step": asdict(self.step), "sampling": asdict(self.sampling)}
        return json.dumps(vars(self) | plain | {"program": program_to_json(self.program)})

    @classmethod
    def from_json(cls, text: str) -> "Job":
        job = json.loads(text)
        rich = {"step": Step(**job["step"]), "sampling": Sampling(**job["sampling"])}
        builder = job["builder"] and Builder(*job["builder"])
        return cls(**job | rich | {"program": program_from_json(job["program"]), "builder": builder})


def perform(backend: Backend, job: Job, *, own_process: bool, live: Live | None = None) -> Outcome:
    """Without a process of its own it must leave no trace, and so it does not measure memory."""
    if job.builder:
        live = partial(job.builder.workload, private=not own_process)
    return _guarded(backend, job, lambda free_bytes: [_measure(backend, job, free_bytes, own_process, live)])[
        0
    ]


def perform_batch(backend: Backend, jobs: Sequence[Job]) -> list[Outcome]:
    """Ops alone, in a worker. They differ in nothing but their `program` and `step`, and fail together."""
    outcomes = _guarded(backend, jobs[0], partial(_profile_ops, backend, jobs))
    return outcomes if len(outcomes) == len(jobs) else outcomes * len(jobs)


def _guarded(backend: Backend, job: Job, measure: Callable[[int], list[Outcome]]) -> list[Outcome]:
    """What `measure` makes of the free bytes, flagged if it had a neighbour, or else its one failure."""
    alone = job.task not in ("load", "warm")  # Those run beside other workers of ours.
    try:
        busy = alone and backend.busy()
        if busy and job.refuse_busy:
            return [Failure("busy", "Another process keeps the device busy, so nothing was measured.")]
        free_bytes = backend.free_memory_bytes()
        try:
            outcomes = measure(free_bytes)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            crowded = (
                busy or job.memory_limit_bytes is not None or free_bytes < _ROOMY_SHARE * job.device_bytes
            )
            return [Failure("out-of-memory", f"It ran out of memory: {first_line(error)}", crowded)]
        return _flagged(outcomes, CONTENDED) if busy or (alone and backend.busy()) else outcomes
    except LcmError as error:
        return [Failure("refused", str(error))]
    except Exception as error:
        where = "".join(f" at {note}" for note in getattr(error, "__notes__", ()) if note.startswith("op "))
        return [Failure("error", f"It failed{where}: {first_line(error)}")]


def _flagged(outcomes: list[Outcome], flag: str) -> list[Outcome]:
    return [
        one if isinstance(one, Failure) or flag in one.flags else replace(one, flags=(*one.flags, flag))
        for one in outcomes
    ]


@contextmanager
def _as_traced(job: Job) -> Iterator[None]:
    # No tensor of a replay requires a gradient, but some kernels save for backward only in grad mode.
    with (
        torch_settings(job.step, job.threads),
        torch.inference_mode(False),
        torch.set_grad_enabled(job.step.train),
    ):
        yield


def _limit_bytes(job: Job, free_bytes: int) -> int:
    return min(int(_FREE_SHARE * free_bytes), job.memory_limit_bytes or 2**63)


def _profile_ops(backend: Backend, jobs: Sequence[Job], free_bytes: int) -> list[Outcome]:
    def calls() -> Generator[Callable[[], object], None, None]:
        for job in jobs:
            assert isinstance(job.program, Op)
            with _as_traced(job):
                yield Replay(graph_of(job.program), backend.device).first_op()

    backend.limit_memory(_limit_bytes(jobs[0], free_bytes))
    sampling = jobs[0].sampling
    with closing(calls()) as each:
        profiled = profile_calls(backend, each, sampling, _OP_BUDGET_MS * sampling.effort)
    if profiled is None:
        return [NO_PROFILER]
    outcomes = [
        replace(one, repeatability=backend.repeatability) if isinstance(one, Measurement) else one
        for one in profiled
    ]
    return _flagged(outcomes, THROTTLED) if backend.throttled() else outcomes


def _measure(backend: Backend, job: Job, free_bytes: int, own_process: bool, live: Live | None) -> Outcome:
    if job.builder and job.task in ("load", "warm"):
        job.builder.build()
    if job.task in ("check", "load"):
        return Measurement()
    end = time.monotonic() + job.time_left_s
    graph = job.program if isinstance(job.program, Graph) else graph_of(job.program)
    limit_bytes = _limit_bytes(job, free_bytes)
    # The real step's weights may be on the device already.
    room_bytes = (job.memory_limit_bytes or job.device_bytes) if live else limit_bytes
    if (needed_bytes := least_bytes(graph)) > room_bytes:
        raise MemoryError(f"it needs at least {size(needed_bytes)}, and may take {size(room_bytes)}.")
    if own_process:
        backend.limit_memory(limit_bytes)

    sampler = Timer(
        backend, job.sampling, _OP_BUDGET_MS if job.task == "op" else _STEP_BUDGET_MS, end, job.threads
    )
    with _as_traced(job):
        work = live(graph, backend.device) if live else Replay(graph, backend.device)
        if job.task in ("warm", "kernels"):
            work.reset()
            work.run()
            backend.synchronize()
        if job.task == "kernels":
            return _time_kernels(backend, work, graph, own_process, live is not None)
        if job.task == "step":
            measurement = _time_step(backend, work, sampler, job.sampling, graph)
        elif isinstance(work, Replay):
            measurement = (
                _time_op(backend, work, sampler, job.sampling) if job.task == "op" else Measurement()
            )
        else:
            return Measurement()
        memory = backend.watch_memory(work) if own_process else None
    measurement = replace(measurement, repeatability=backend.repeatability, live=live is not None)
    if job.task == "step" and time.monotonic() + PROBE_S < end and (host := backend.probe_host()):
        measurement = replace(measurement, host_python_ns=host.python_ns, host_launch_us=host.launch_us)
    if memory is None:
        return measurement
    if job.memory_limit_bytes and memory.peak_bytes > job.memory_limit_bytes:
        raise MemoryError(f"it took {size(memory.peak_bytes)}, and may take {size(job.memory_limit_bytes)}.")
    if isinstance(job.program, Op):
        return replace(measurement, workspace_bytes=memory.workspace_bytes.get(0))
    return replace(
        measurement,
        peak_memory_bytes=memory.peak_bytes,
        reserved_memory_bytes=memory.reserved_bytes,
        op_workspace_bytes=tuple(map(memory.workspace_bytes.get, range(len(graph))))
        if memory.workspace_bytes
        else (),
    )


def _time_op(backend: Backend, work: Replay, sampler: Timer, sampling: Sampling) -> Measurement:
    call = work.first_op()
    backend.settle()
    last_ms = sampler.warm_up(call)
    count = 1 if last_ms is None else _runs_filling(_OP_SAMPLE_MS, last_ms)
    replay = backend.capture(_Unrolled(call, count)) if sampling.method == "graph-replay" else None

    def take() -> Sample:
        nonlocal count
        device_ms, host_ms = backend.time_calls(replay, 1) if replay else backend.time_calls(call, count)
        backend.rest(device_ms)
        sample = Sample(device_ms / count, host_ms / count)
        if not replay and last_ms is not None:  # A slow first call must not decide it for good.
            count = _runs_filling(_OP_SAMPLE_MS, max(device_ms, host_ms) / count)
        return sample

    samples, flags = sampler.collect(take)
    host_ms = None if replay else statistics.median(sample.host_time_ms for sample in samples)
    return Measurement(_rounded([sample.time_ms for sample in samples]), host_ms, flags=flags)


def _runs_filling(sample_ms: float, run_ms: float) -> int:
    return math.ceil(sample_ms / max(run_ms, sample_ms / _MOST_RUNS))


def _time_step(
    backend: Backend, work: Workload, sampler: Timer, sampling: Sampling, graph: Graph
) -> Measurement:
    def run_once() -> None:
        work.reset()
        work.run()

    last_ms = sampler.warm_up(run_once)
    count = _runs_filling(_STEP_SAMPLE_MS, last_ms) if last_ms and sampling.repeats is None else 1
    replay = backend.capture(work) if sampling.method == "graph-replay" else None

    def take() -> Sample:
        return sorted((timed_run() for _ in range(count)), key=lambda run: run.time_ms)[count // 2]

    def timed_run() -> Sample:
        watch = Stopwatch(backend.clock_ms)
        if not replay:
            work.reset()
        backend.synchronize()
        start = backend.clock_ms()
        if replay:
            replay()
        else:
            work.run(watch)
        issued = backend.clock_ms()
        backend.synchronize()
        end = issued if backend.synchronous else backend.clock_ms()
        return Sample(end - start, issued - start, watch.times_ms)

    samples, flags = sampler.collect(take)
    host_times = _medians([sample.op_times_ms for sample in samples], len(graph))
    return Measurement(
        _rounded([sample.time_ms for sample in samples]),
        statistics.median(_rounded([sample.host_time_ms for sample in samples])),
        op_times_ms=_on_device(graph, host_times) if backend.synchronous else (),
        op_host_times_ms=host_times,
        flags=flags,
    )


def _time_kernels(backend: Backend, work: Workload, graph: Graph, own_process: bool, live: bool) -> Outcome:
    # A device's profiler can slow a process for good, so the user's gets the plain way.
    if own_process and (step := profile_step(backend, work, graph, live=live)):
        return replace(step, live=live)
    if live or graph.step.compile:  # Neither lets a clock in between its ops.
        return NO_PROFILER if own_process else Failure("refused", "Your own process is never profiled.")
    time_ops = backend.time_ops if own_process else partial(Backend.time_ops, backend)
    runs = [time_ops(work) for _ in range(STEP_RUNS)]
    times_ms = _on_device(graph, _medians([times for times, _ in runs], len(graph)))
    return Measurement(op_times_ms=times_ms, notes=tuple({note: None for _, note in runs if note}))


def _on_device(graph: Graph, times_ms: Sequence[float | None]) -> tuple[float | None, ...]:
    """These times, with 0 for the ops that give the device nothing to do."""
    return tuple(
        0.0 if kinds.is_free(node.op) else time for node, time in zip(graph.nodes, times_ms, strict=False)
    )


def _medians(runs: Sequence[Mapping[int, float]], op_count: int) -> tuple[float | None, ...]:
    if not any(runs):
        return ()
    columns = ([run[op_id] for run in runs if op_id in run] for op_id in range(op_count))
    return tuple(_rounded([statistics.median(times)])[0] if times else None for times in columns)


def _rounded(times_ms: Sequence[float]) -> tuple[float, ...]:
    """To the nanosecond, which halves a record's size."""
    return tuple(round(time, 6) for time in times_ms)


def least_bytes(graph: Graph) -> int:
    """What it holds from the start, and the most that one op adds."""
    present = sum(item.size_bytes for item in graph.storages if item.allocated_at is None and not item.host)
    largest = 0 if graph.step.compile else max((node.op.output_bytes for node in graph.nodes), default=0)
    return max(present, largest) if len(graph) > 1 else present + largest


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error) for sign in signs
    )


@dataclass
class _Unrolled:
    """Several calls of one op as a workload."""

    call: Callable[[], object]
    count: int
    resident_bytes: int = 0

    def reset(self) -> None:
        pass

    def run(self, watch: object = None) -> None:
        for _ in range(self.count):
            self.call()
