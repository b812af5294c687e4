"""One measurement from start to end: which jobs it takes, and which process runs each.

A profiler slows its process for good, so times and kernels come from two processes. A step goes one of two
ways. If a worker can build the program, both build it. Otherwise they replay its graph, and the program
itself is only timed: in a fork, or else in the caller's process.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from lcm.devices import DeviceSpec
from lcm.graph import Graph, Step
from lcm.profiling import isolation
from lcm.profiling.backends.backend import Backend
from lcm.profiling.executor.allowlist import called, is_custom
from lcm.profiling.jobs import Job, perform
from lcm.profiling.live import Builder, UserProgram
from lcm.profiling.lock import IN_USE, device_lock
from lcm.profiling.merging import with_kernels, with_live
from lcm.store.record import Failure, Measurement, Outcome, ops_of
from lcm.tracing.patches import random_state_kept

START_S = 300.0
LOCK_S = 900.0
OUT_OF_TIME = Failure("deadline", "The time for measuring ran out.")

_IMPORTS_S = 60.0
"""What a worker may take, beyond a job's own timeout, to import a model's library."""
_SHARED_MEMORY = 0.4
"""A step whose storages add up to less than this share of the device can run in two workers at once."""


def threads_of(device: DeviceSpec) -> int:
    return device.processors if device.local == "cpu" else torch.get_num_threads()


def is_portable(backend: Backend, job: Job) -> bool:
    """Whether a fresh interpreter has all that the job needs."""
    return bool(isolation.import_path(backend)) and not any(map(is_custom, called(ops_of(job.program))))


def worker_for(backend: Backend, step: Step, *, profiling: bool, number: int = 0) -> isolation.Worker:
    # cuDNN keeps its plans whatever the flag says later.
    benchmark = step.cudnn_benchmark and backend.device.type == "cuda"
    return isolation.worker_for(backend, (profiling, benchmark, number))


def start_worker(backend: Backend, step: Step) -> None:
    if isolation.import_path(backend):
        worker_for(backend, step, profiling=False).start()


def conduct(
    backend: Backend,
    job: Job,
    live: UserProgram | Builder | None,
    refusal: Failure | None,
    deadline: float,
    timeout_s: float,
) -> tuple[Outcome, float]:
    """The outcome, and the seconds that it took once the workers and the lock were had.

    A `refusal` says why the graph may not be run, which leaves the `live` program alone.
    """
    live = live if job.sampling.method == "eager" else None
    if refusal and not live:
        return refusal, 0.0
    session = _Session(backend, job, live, refusal, Limits(deadline, timeout_s))
    if failure := session.prepare():
        return failure, 0.0
    with device_lock(backend.identity(), min(deadline, time.monotonic() + LOCK_S)) as held:
        if not held:
            return IN_USE, 0.0
        start = time.monotonic()
        return session.measure(), time.monotonic() - start


@dataclass(frozen=True)
class Limits:
    deadline: float
    """A `time.monotonic()`. Missing it says nothing about the work."""
    timeout_s: float
    """For each job."""

    def end(self) -> float:
        """When a job that starts now must have ended."""
        return min(self.deadline, time.monotonic() + self.timeout_s)

    def explain(self, outcome: Outcome, end: float) -> Outcome:
        """The outcome of a job that had until `end`. If it was stopped, this says by which limit."""
        if outcome is not isolation.TIMED_OUT:
            return outcome
        if end == self.deadline:
            return OUT_OF_TIME
        return Failure("timeout", f"It did not finish within {self.timeout_s:g} s, and was stopped.")

    def run(self, worker: isolation.Worker, job: Job) -> Outcome:
        end = self.end()
        if (left_s := end - time.monotonic()) <= 0:
            return self.explain(isolation.TIMED_OUT, end)
        return self.explain(worker.run(replace(job, time_left_s=left_s), end), end)


class _Session:
    def __init__(
        self,
        backend: Backend,
        job: Job,
        live: UserProgram | Builder | None,
        refusal: Failure | None,
        limits: Limits,
    ) -> None:
        self._backend, self._job, self._limits = backend, job, limits
        self._live, self._refusal = live, refusal
        self._portable = is_portable(backend, job)
        self._profiles = job.task == "step" and (
            backend.profiles_kernels or not (backend.synchronous or job.step.compile)
        )
        builder = live.builder if isinstance(live, UserProgram) else live
        self._builder = builder if self._portable and self._profiles else None
        forks = isolation.can_fork(backend, autograd=job.step.train)
        # The graph of such a step would add nothing but a second compilation.
        self._only_live = bool(live) and job.step.compile and forks and not self._profiles
        self._timer = worker_for(backend, job.step, profiling=False)
        self._profiler = worker_for(backend, job.step, profiling=True)

    def prepare(self) -> Failure | None:
        """All that needs no lock: workers start, and a program that must run here is built."""
        replays = self._portable and not (self._refusal or self._only_live)
        workers = [self._timer, self._profiler][: 1 + self._profiles] if replays or self._builder else []
        for worker in workers:
            worker.start()
        if isinstance(self._live, Builder) and not self._builder:
            with suppress(Exception):  # The job meets the same error, and reports it.
                self._live = self._live.build()
        end = min(self._limits.deadline, time.monotonic() + START_S)
        return next(filter(None, (worker.wait_until_ready(end) for worker in workers)), None)

    def measure(self) -> Outcome:
        live = self._live
        if self._builder:
            built = self._built(replace(self._job, builder=self._builder))
            if isinstance(built, Measurement) or built.cause in ("busy", "deadline"):
                return built
            if isinstance(live, Builder) or built.cause in ("crash", "timeout"):
                return with_live(self._replayed(), built)
        if self._only_live:
            return self._run_here(self._job, live)
        replayed = self._replayed()
        if live and _is_worth_trying(self._job, replayed):
            return with_live(replayed, self._run_here(self._job, live))
        return replayed

    def _built(self, job: Job) -> Outcome:
        """The program itself, timed in one worker and profiled in the other."""
        # Imports and cuDNN's plans take seconds in each process, so the two do that side by side.
        first = replace(job, task="warm" if _can_share_device(job) else "load")
        patient = replace(self._limits, timeout_s=self._limits.timeout_s + _IMPORTS_S)
        if job.refuse_busy and isinstance(idle := self._run(replace(job, task="check")), Failure):
            return idle
        with ThreadPoolExecutor(1) as other:
            other.submit(patient.run, self._profiler, first)
            ready = patient.run(self._timer, first)
        timed = ready if isinstance(ready, Failure) else self._run(job)
        if isinstance(timed, Failure):
            return timed
        profiled = self._run(replace(job, task="kernels"))
        if isinstance(profiled, Failure) and not (self._refusal or job.step.compile):
            profiled = self._run(replace(self._job, task="kernels"))
        return with_kernels(timed, profiled)

    def _replayed(self) -> Outcome:
        """The op or the graph, on stand-in values."""
        timed = self._refusal or self._run(self._job)
        if self._profiles and isinstance(timed, Measurement):
            return with_kernels(timed, self._run(replace(self._job, task="kernels")))
        return timed

    def _run(self, job: Job) -> Outcome:
        if not self._portable:
            return self._run_here(job, None)
        return self._limits.run(self._profiler if job.task == "kernels" else self._timer, job)

    def _run_here(self, job: Job, live: UserProgram | Builder | None) -> Outcome:
        """With what only this process has: in a fork of it, if the device allows one."""
        backend, end = self._backend, self._limits.end()
        job = replace(job, time_left_s=end - time.monotonic())
        forks = isolation.can_fork(backend, autograd=live is not None and job.step.train)
        step = partial(live.workload, private=not forks) if live else None

        def in_fork() -> Outcome:
            backend.start()
            if not live:
                backend.standardize()
            return perform(backend, job, own_process=True, live=step)

        if job.time_left_s <= 0:
            return self._limits.explain(isolation.TIMED_OUT, end)
        if forks:
            return self._limits.explain(isolation.run_forked(in_fork, end), end)
        devices = [] if backend.device.type == "cpu" else [backend.device]
        with (
            random_state_kept(),
            torch.random.fork_rng(devices, device_type=backend.device.type if devices else "cuda"),
        ):
            outcome = perform(backend, job, own_process=False, live=step)
        if devices:
            with suppress(RuntimeError):  # The outcome tells of a ruined context.
                backend.release_memory()
        return outcome


def _can_share_device(job: Job) -> bool:
    """A library that times its candidates, or that is short of memory, would choose other kernels."""
    assert isinstance(job.program, Graph)
    total_bytes = sum(storage.size_bytes for storage in job.program.storages)
    return total_bytes < _SHARED_MEMORY * job.device_bytes and not (
        job.step.cudnn_benchmark or job.step.compile
    )


def _is_worth_trying(job: Job, replayed: Outcome) -> bool:
    """A step that crashed, hung or was too large as a graph is not run for real."""
    if isinstance(replayed, Measurement) or replayed.cause in ("error", "refused"):
        return True
    # What crowded the worker out may be the user's own model, which the real step can share.
    return replayed.cause == "out-of-memory" and replayed.circumstantial and not job.memory_limit_bytes
