"""Running a campaign: stations take jobs from a queue, and store the results before they take more."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from lcm.campaign.clock import Clock
from lcm.campaign.plan import WorkItem
from lcm.campaign.station import Identity, Station, StationLost
from lcm.devices import DeviceSpec
from lcm.errors import LcmError
from lcm.graph import Graph
from lcm.store.record import Record, device_key, settings_key, subject_of, versions_key
from lcm.store.sqlite import Store

_ATTEMPTS = 3
_HOPELESS = 10
_BUSY_PAUSE_S = 1.0
_LAST_S = 5.0
"""A batch stops a little before the deadline. With less than this left, the time is up."""


@dataclass
class Tally:
    ops: int = 0
    graphs: int = 0
    known: int = 0
    """Jobs that the store held already."""
    disturbed: int = 0
    """Jobs left for a later run, because other processes were using the device."""
    waiting: bool = False
    """Another process keeps the device busy at present."""
    lost_workers: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    finished: bool = False
    """The jobs ran out before the time did."""


Source = Callable[[DeviceSpec], Generator[WorkItem, None, None]]


class Campaign:
    """`source` gives the jobs for a kind of device. `report` is called after each, from any thread."""

    def __init__(
        self, source: Source, store: Store, clock: Clock, report: Callable[[Tally, WorkItem], None]
    ) -> None:
        self._source, self._store, self._clock = source, store, clock
        self._tally, self._report = Tally(), report
        self._queues: dict[Hashable, _Queue] = {}
        self._restarts: Counter[str] = Counter()
        """By op. Each takes seconds, so an op that keeps causing them would use up the time."""
        self._lock = threading.Lock()

    def run(self, stations: Sequence[Station]) -> Tally:
        threads = ThreadPoolExecutor(len(stations))
        try:
            if len(stations) == 1:  # In this thread Ctrl-C stops the measurement under way.
                losses = [self._serve(stations[0])]
            else:
                losses = list(threads.map(self._serve, stations))
        finally:
            self._tally.finished = self._clock.left_s() > 0
            self._clock.stop()
            threads.shutdown(wait=False)
            for queue in self._queues.values():
                queue.close()
        if all(losses) and not (self._queues and all(queue.done for queue in self._queues.values())):
            raise LcmError(
                f"No worker is left: {losses[0]} What was measured is stored, and a new run resumes."
            )
        return self._tally

    def _serve(self, station: Station) -> StationLost | None:
        """Until the time or the jobs run out, or the station is lost for good."""
        try:
            while not self._work(station, station.connect(self._clock.deadline)):
                pass
        except StationLost as loss:
            return loss
        except BaseException:
            self._clock.stop()
            raise
        return None

    def _work(self, station: Station, identity: Identity) -> bool:
        """Returns whether the station lasted."""
        with self._lock:
            key = device_key(identity.device), versions_key(identity.versions)
            if key not in self._queues:
                self._queues[key] = _Queue(self._source(identity.device))
            queue = self._queues[key]
        while self._clock.left_s() > 0 and (jobs := queue.take(station.batch_size)):
            again = jobs
            try:
                again = self._do(jobs, station, identity, queue)
            except StationLost:
                attempts = [(job, queue.count_attempt(job)) for job in jobs]
                again = [job for job, count in attempts if count < _ATTEMPTS]
                with self._lock:
                    self._tally.lost_workers += 1
                for job in (job for job, count in attempts if count >= _ATTEMPTS):
                    self._fail(f"{job.program.name}: Each worker that tried it died.")
                return False
            finally:
                queue.settle(len(jobs), again)
            self._report(self._tally, jobs[-1])
        return True

    def _do(
        self, jobs: list[WorkItem], station: Station, identity: Identity, queue: "_Queue"
    ) -> list[WorkItem]:
        """Returns those that have to be done again."""
        if not (jobs := [job for job in jobs if self._is_due(job, identity)]):
            return []
        records = station.measure(jobs, self._clock.deadline)
        self._clock.start()
        self._store.put(*(record for record in records if record.reusable))
        self._tally.waiting = any(record.failure and record.failure.cause == "busy" for record in records)
        # Failures come last: a batch that holds one measurement is not hopeless.
        results = sorted(zip(jobs, records, strict=True), key=lambda result: result[1].failure is not None)
        again = [job for job, record in results if not self._count(job, record, queue)]
        if self._tally.waiting:
            time.sleep(min(_BUSY_PAUSE_S, self._clock.left_s()))
        return again

    def _is_due(self, job: WorkItem, identity: Identity) -> bool:
        if self._store.lookup([subject_of(job.program)], identity.device, job.step, identity.versions):
            with self._lock:
                self._tally.known += 1
            return False
        if self._restarts[job.program.name] >= _ATTEMPTS:
            self._fail(f"{job.program.name}: Not tried, as it has crashed or hung {_ATTEMPTS} times.")
            return False
        return True

    def _count(self, job: WorkItem, record: Record, queue: "_Queue") -> bool:
        """Returns whether the job is done with."""
        tally, name, failure = self._tally, job.program.name, record.failure
        if failure and failure.cause == "busy":
            return False
        if failure and (record.reusable or failure.cause == "refused"):
            self._fail(f"{name}: {failure.message}")
            with self._lock:
                self._restarts[name] += failure.cause in ("crash", "timeout")
        elif record.reusable:
            with self._lock:
                tally.ops += record.kind == "op"
                tally.graphs += record.kind == "graph"
        elif failure and failure.cause == "deadline" and self._clock.left_s() < _LAST_S:
            self._clock.stop()
        elif self._clock.left_s():
            if queue.count_attempt(job) < _ATTEMPTS:
                return False
            with self._lock:
                tally.disturbed += 1
        return True

    def _fail(self, why: str) -> None:
        tally = self._tally
        with self._lock:
            tally.failures[why] += 1
            if tally.failures.total() >= _HOPELESS and not (tally.ops or tally.graphs or tally.known):
                raise LcmError(f"The first {_HOPELESS} jobs all failed; try `lcm doctor`. The last was {why}")


class _Queue:
    """Each distinct job once. One that a station gives back goes to the front."""

    def __init__(self, jobs: Generator[WorkItem, None, None]) -> None:
        self._jobs = jobs
        self._returned: deque[WorkItem] = deque()
        self._seen: set[Hashable] = set()
        self._attempts: Counter[Hashable] = Counter()
        self._taken = 0
        self._closed = False
        self._changed = threading.Condition()
        self.done = False

    def take(self, batch_size: int) -> list[WorkItem]:
        """One graph, or up to so many ops. Graphs that lie among those ops come next."""
        with self._changed:
            while not self._closed:
                if jobs := self._next_batch(batch_size):
                    self._taken += len(jobs)
                    return jobs
                if not self._taken:
                    self.done = True
                    break
                self._changed.wait()  # A job that is out may yet come back.
        return []

    def settle(self, count: int, again: Sequence[WorkItem]) -> None:
        with self._changed:
            self._taken -= count
            self._returned.extend(again)
            self._changed.notify_all()

    def count_attempt(self, job: WorkItem) -> int:
        """How often it has now been tried in vain."""
        with self._changed:
            self._attempts[_key(job)] += 1
            return self._attempts[_key(job)]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._jobs.close()
            self._changed.notify_all()

    def _next_batch(self, size: int) -> list[WorkItem]:
        ops: list[WorkItem] = []
        graphs: list[WorkItem] = []
        while len(ops) < size and (job := self._returned.popleft() if self._returned else self._next_new()):
            is_graph = isinstance(job.program, Graph)
            if is_graph and not ops:
                return [job]
            (graphs if is_graph else ops).append(job)
        self._returned.extendleft(reversed(graphs))
        return ops

    def _next_new(self) -> WorkItem | None:
        for job in self._jobs:
            if (key := _key(job)) not in self._seen:
                self._seen.add(key)
                return job
        return None


def _key(job: WorkItem) -> Hashable:
    return subject_of(job.program), settings_key(job.step)
