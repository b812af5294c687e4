"""From a graph, a source of op costs and a placement to a timeline for each device and stream."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lcm.analytic import timeline
from lcm.analytic.collectives import Network, cost_of
from lcm.analytic.queues import queues_ms
from lcm.cost import Cost, Estimate
from lcm.cost.estimate import Source, joint_source
from lcm.cost.text import notes, table
from lcm.cost.units import duration
from lcm.devices import DeviceLike, DeviceSpec, resolve_device
from lcm.errors import LcmError
from lcm.graph import Graph, Node
from lcm.graph.collective import COMMUNICATION_STREAM, collective_kind
from lcm.graph.graph import check_graph
from lcm.graph.kinds import is_free
from lcm.graph.passes.bucketing import CANDIDATE_MIB, bucket_all_reduces
from lcm.graph.passes.compiled import as_compiled
from lcm.graph.passes.ordering import dependencies, describe, issue_order
from lcm.planning.builder import SERIAL, Devices, as_devices
from lcm.planning.request import check_amount, check_count, lasting_reasons, split_options
from lcm.predictor import Predictor

Time = float | Estimate | None
Costs = Predictor | Cost | Mapping[Any, Time] | Sequence[Time] | Callable[[Node], Time]
Placement = Mapping[int | str, Devices] | Callable[[Node], Devices | None]

_HOST_BOUND = (
    "The host takes longer to issue these ops than the device to run them; the timeline leaves it out."
)


@dataclass(frozen=True, slots=True)
class Span:
    """One node on one device."""

    id: int | None
    """The node, or None for a transfer that the placement made necessary."""
    name: str
    module: str
    device: int
    stream: int
    start_ms: float
    end_ms: float
    wait_ms: float = 0.0
    """How long this member of a collective was ready before the last one."""


@dataclass(frozen=True, repr=False)
class Timeline:
    """What the devices do during one step."""

    time_ms: Estimate
    exposed_communication_ms: Estimate
    """How much shorter the step would be if communication took no time."""
    streams: Mapping[tuple[int, int], tuple[Span, ...]]
    """By (device, stream), in order."""
    reasons: tuple[str, ...]

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(span for spans in self.streams.values() for span in spans)

    def __repr__(self) -> str:
        return f"<Timeline of {len(self.streams)} streams: {duration(self.time_ms)}>"

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("device", "stream", "ops", "busy", "waiting for others", "ends at")]
        for (device, stream), spans in self.streams.items():
            busy, waiting = sum(s.end_ms - s.start_ms for s in spans), sum(s.wait_ms for s in spans)
            times = map(duration, (busy, waiting, spans[-1].end_ms))
            rows.append((str(device), str(stream), str(len(spans)), *times))
        title = f"{duration(self.time_ms)}, of which communication {duration(self.exposed_communication_ms)}"
        return "\n".join([title, table(rows, left=0), notes(self.reasons)]).rstrip()


def simulate(
    graph: Graph,
    costs: Costs | None = None,
    *,
    placement: Placement | None = None,
    network: Network | None = None,
    **options: Any,
) -> Timeline:
    """Run each stream in order, and each node as soon as what it needs is there.

    `costs` is a Predictor, this graph's Cost, or times in ms: a list, a function of the node, or a mapping
    from ids, modules or op names. Without it, `options` such as `device` make a predictor. A collective with
    no time of its own is costed by `network`. `placement` overrides the graph's: it is a function of the
    node, or a mapping from ids or modules (with all that they contain) to one device or several.
    """
    check_graph(graph)
    if isinstance(costs, Predictor):
        costs, options = None, {**options, "predictor": costs}
    device = None
    if costs is None or options:
        predictor, step = split_options(options)
        device = predictor.device
        costs = predictor.predict(graph, **step) if costs is None else costs
    reasons: list[str] = []
    if isinstance(costs, Cost):
        graph = as_compiled(graph) if graph.step.compile else graph
        device = device or costs.device
        reasons = [reason for reason in lasting_reasons(costs) if reason != SERIAL]
        reasons += [_HOST_BOUND] if costs.bound == "host" else []
    run = _Run(graph, device, network or Network(), reasons)
    times, places = _times(graph, costs), _places(graph, placement)
    needs = dependencies(graph)
    writers: list[dict[int, int]] = [{} for _ in graph.nodes]
    for writer, reader, storage in graph.data_edges():
        writers[reader][storage] = writer
    for index in issue_order(graph, needs):
        run.add(index, times[index], places[index], needs[index], writers[index])
    return run.timeline()


def bucket(
    graph: Graph,
    bucket_mib: float | Literal["auto"] | None = None,
    costs: Costs | None = None,
    *,
    network: Network | None = None,
    **options: Any,
) -> Graph:
    """Merge a graph's all-reduces by group, reduction and dtype, in order, as DDP's `bucket_cap_mb` does.

    "auto" simulates several sizes, with the other arguments as in `simulate`, and takes the fastest.
    """
    check_graph(graph)
    if bucket_mib != "auto":
        check_amount("bucket_mib", bucket_mib or 0)
        return bucket_all_reduces(graph, bucket_mib)
    if isinstance(costs, Cost | Sequence) or (isinstance(costs, Mapping) and int in map(type, costs)):
        raise LcmError(
            "Bucketing renumbers the nodes, so give costs by name, by a function or by a Predictor."
        )
    choices = {choice.hash: choice for choice in (bucket_all_reduces(graph, m) for m in (0, *CANDIDATE_MIB))}
    return min(
        choices.values(), key=lambda choice: simulate(choice, costs, network=network, **options).time_ms
    )


def collective_time(
    kind: str, size_bytes: float, *, devices: int, device: DeviceLike, network: Network | None = None
) -> Estimate:
    """The ms that a collective takes among devices 0 to `devices` - 1. `size_bytes` is the whole tensor's."""
    check_amount("size_bytes", size_bytes)
    check_count("devices", devices)
    if kind == "send" and devices != 2:
        raise LcmError(f"A send is between 2 devices, not {devices}.")
    return cost_of(kind, size_bytes, range(devices), resolve_device(device), network or Network())[0]


class _Run:
    def __init__(
        self, graph: Graph, device: DeviceSpec | None, network: Network, reasons: Sequence[str]
    ) -> None:
        self._graph, self._device, self._network = graph, device, network
        self._schedule = timeline.Schedule()
        self._ends: dict[int, dict[int, np.ndarray]] = {}
        self._copies: dict[tuple[int, int, int], np.ndarray] = {}
        self._synced: dict[int, np.ndarray] = {}
        self._streams: dict[tuple[int, int], list[Span]] = {}
        self._reasons = dict.fromkeys(reasons)
        self._sources: set[Source] = set()
        self._link_sources: set[Source] = set()

    def add(
        self,
        index: int,
        time: Estimate | None,
        devices: tuple[int, ...],
        needs: set[int],
        writers: dict[int, int],
    ) -> None:
        """`writers` has the node that last wrote each input storage."""
        node = self._graph.nodes[index]
        kind = collective_kind(node.op)
        readers = devices[:1] if kind in ("send", "broadcast") else devices
        after = {}
        for device in devices:
            # A control edge holds across devices. Any other matters only where both nodes run.
            moments = [end for other in node.after for end in self._ends[other].values()]
            moments += [self._ends[other][device] for other in needs if device in self._ends[other]]
            if device in readers and not is_free(node.op):
                moments += [self._fetch(node, storage, writer, device) for storage, writer in writers.items()]
            after[device] = [*moments, self._synced.get(device, timeline.INSTANT)]

        if kind is not None:
            time = time or self._link_time(kind, node.op.arg("bytes"), devices)
            self._link_sources.add(time.source)
            self._ends[index] = dict.fromkeys(devices, self._together(index, node, time, after))
            return
        if time is None and not is_free(node.op):
            raise LcmError(f"The costs give no time for {describe(self._graph, index)}.")
        scenarios = timeline.INSTANT if time is None else timeline.computing(time)
        self._sources.update([time.source] if time and time.high else [])
        self._ends[index] = {}
        for device in devices:
            if is_free(node.op) and not scenarios.any():  # A view holds no place in a queue.
                self._ends[index][device] = self._schedule.ready_at([], after[device])
                continue
            start = self._schedule.ready_at([(device, node.stream)], after[device])
            end = self._ends[index][device] = self._schedule.run(scenarios, [(device, node.stream)], [start])
            self._record(index, node, device, start, start, end)
            if node.sync:
                self._synced[device] = end

    def timeline(self) -> Timeline:
        source = joint_source(self._sources | self._link_sources or {"analytic"})
        end = self._schedule.end
        return Timeline(
            timeline.elapsed(end, source),
            timeline.exposed(end, joint_source(self._link_sources or {source})),
            {queue: tuple(spans) for queue, spans in sorted(self._streams.items())},
            tuple(self._reasons),
        )

    def _fetch(self, reader: Node, storage: int, writer: int, device: int) -> np.ndarray:
        """When `device` has what `writer` wrote. It is sent there once, if it was made elsewhere."""
        ends = self._ends[writer]
        if device in ends:
            return ends[device]
        if (storage, writer, device) not in self._copies:
            source = min(ends, key=lambda other: (abs(other - device), other))
            time = self._link_time("send", self._graph.storages[storage].size_bytes, (source, device))
            self._link_sources.add(time.source)
            transfer = reader._replace(op=replace(reader.op, name="transfer"), stream=COMMUNICATION_STREAM)
            end = self._together(None, transfer, time, {source: [ends[source]], device: [ends[source]]})
            self._copies[storage, writer, device] = end
        return self._copies[storage, writer, device]

    def _together(
        self, index: int | None, node: Node, time: Estimate, after: Mapping[int, Sequence[np.ndarray]]
    ) -> np.ndarray:
        ready = {device: self._schedule.ready_at([(device, node.stream)], after[device]) for device in after}
        start = self._schedule.ready_at([], list(ready.values()))
        end = self._schedule.run(
            timeline.communicating(time), [(device, node.stream) for device in after], [start]
        )
        for device in after:
            self._record(index, node, device, ready[device], start, end)
        return end

    def _link_time(self, kind: str, size_bytes: int, group: tuple[int, ...]) -> Estimate:
        time, reasons = cost_of(kind, size_bytes, group, self._device, self._network)
        self._reasons.update(dict.fromkeys(reasons))
        return time

    def _record(self, index: int | None, node: Node, device: int, *moments: np.ndarray) -> None:
        ready, start, end = map(timeline.expected, moments)
        span = Span(index, node.name, node.module, device, node.stream, start, end, start - ready)
        self._streams.setdefault((device, node.stream), []).append(span)


def _times(graph: Graph, costs: Costs) -> list[Estimate | None]:
    nodes = graph.nodes
    times: Sequence[Time]
    if isinstance(costs, Cost):
        if [op.name for op in costs.ops] != [node.name for node in nodes]:
            raise LcmError("That Cost is of another graph. Predict or measure this one.")
        stretch = _stretch(costs)
        times = [None if op.kind == "collective" else op.time_ms and op.time_ms * stretch for op in costs.ops]
    elif isinstance(costs, Mapping):
        keys = ((index, node.module, node.name) for index, node in enumerate(nodes))
        times = [next((costs[key] for key in names if key in costs), None) for names in keys]
    elif callable(costs):
        times = [costs(node) for node in nodes]
    elif isinstance(costs, Sequence | np.ndarray) and not isinstance(costs, str) and len(costs) == len(nodes):
        times = costs
    else:
        raise LcmError(
            f"costs must be a Predictor, a Cost, a function, a mapping or a list of {len(nodes)} times."
        )
    for index, time in enumerate(times):
        if time is not None:
            check_amount(f"The time of node {index}", time.value if isinstance(time, Estimate) else time)
    return [
        t if t is None or isinstance(t, Estimate) else Estimate.exact(float(t), "analytic") for t in times
    ]


def _stretch(cost: Cost) -> float:
    """By how much a predicted step outlasts its two queues, through the gaps between kernels and a clock
    that sinks under load. In a measured step the rest may as well be the program's Python."""
    if not cost.time_ms or cost.time_ms.source == "measured":
        return 1.0
    host_ms = np.array([float(op.host_time_ms or 0) for op in cost.ops])
    device_ms = np.array([float(op.time_ms or 0) for op in cost.ops])
    one_queue = cost.device is not None and cost.device.kind == "cpu"
    both_ms = queues_ms(host_ms, device_ms, [at for at, op in enumerate(cost.ops) if op.sync or one_queue])
    return max(cost.time_ms.value / both_ms, 1.0) if both_ms else 1.0


def _places(graph: Graph, placement: Placement | None) -> list[tuple[int, ...]]:
    """A node that nothing places stays with the one before it."""
    if isinstance(placement, Mapping):
        known = {key for index, node in enumerate(graph.nodes) for key in _names(index, node)}
        if strays := [key for key in placement if key not in known]:
            raise LcmError(f"The placement names {strays[0]!r}, which is no node or module of the graph.")
    elif placement is not None and not callable(placement):
        raise LcmError(f"placement must be a mapping or a function, not a {type(placement).__name__}.")
    places, current = [], as_devices(0)
    for index, node in enumerate(graph.nodes):
        if collective_kind(node.op):
            places.append(as_devices(node.op.arg("group")))
            continue
        if isinstance(placement, Mapping):
            chosen = next((placement[key] for key in _names(index, node) if key in placement), None)
        else:
            chosen = placement(node) if placement else None
        current = (node.devices or current) if chosen is None else as_devices(chosen)
        places.append(current)
    return places


def _names(index: int, node: Node) -> list[int | str]:
    """The node's id, its module and the modules around that, innermost first."""
    parts = node.module.split(".")
    return [index, *(".".join(parts[:length]) for length in range(len(parts), -1, -1))]
