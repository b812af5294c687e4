"""A station: one device that a campaign measures on."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from lcm.campaign.plan import WorkItem
from lcm.devices import DeviceSpec
from lcm.errors import LcmError
from lcm.graph import Graph
from lcm.profiling.measurer import Measurer, Request
from lcm.profiling.sampling import Sampling
from lcm.store.record import Record
from lcm.workloads.zoo import ZooModel


class Identity(NamedTuple):
    """Stations that agree in this do the same work, so they share it."""

    device: DeviceSpec
    versions: Mapping[str, str]


class StationLost(LcmError):
    """The process or the machine behind a station has died."""


class Station(Protocol):
    """One device that measures. A deadline is a `time.monotonic()`."""

    batch_size: int
    """It is known once it is connected."""

    def connect(self, deadline: float) -> Identity:
        """Wait until it is there. This is called again after it was lost."""

    def measure(self, jobs: Sequence[WorkItem], deadline: float) -> list[Record]:
        """One graph, or up to `batch_size` ops."""


class LocalStation:
    def __init__(
        self, device: str, effort: float, timeout_s: float | None, allow_ops: Collection[str]
    ) -> None:
        self._measurer = Measurer(
            device, sampling=Sampling(effort=effort), timeout_s=timeout_s, allow_ops=allow_ops
        )
        self.batch_size = 1

    def connect(self, deadline: float) -> Identity:
        self._measurer.start(for_batches=True)
        self.batch_size = self._measurer.batch_size
        return Identity(self._measurer.device, self._measurer.versions)

    def measure(self, jobs: Sequence[WorkItem], deadline: float) -> list[Record]:
        program, _, family, _, original = jobs[0]
        if isinstance(program, Graph):
            live = original.builder() if isinstance(original, ZooModel) else original
            return [self._measurer.measure_graph(program, live=live, deadline=deadline, family=family)]
        requests = [Request(job.program, job.step, job.family, job.trusted) for job in jobs]
        return self._measurer.measure_ops(requests, deadline=deadline)
