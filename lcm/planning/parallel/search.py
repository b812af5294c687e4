"""Costing a parallel plan from the training step of one device, and searching for the best plans."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from lcm.analytic import timeline
from lcm.analytic.collectives import Network
from lcm.analytic.memory import context
from lcm.cost import Estimate
from lcm.cost.cost import headroom
from lcm.cost.estimate import joint_source
from lcm.cost.fit import EXPANDABLE_HELPS, fit_clause
from lcm.errors import LcmError
from lcm.graph import Graph
from lcm.graph.collective import collective_kind
from lcm.graph.passes.bucketing import CANDIDATE_MIB
from lcm.planning.arguments import check_count, reasons_for_any_placement, split_options
from lcm.planning.parallel.layers import Layers, layers_of
from lcm.planning.parallel.memory import PlanMemory
from lcm.planning.parallel.plan import MOST_DEVICES, Bucket, Plan, PlanCost, Stage
from lcm.planning.parallel.schedule import PlanTimer
from lcm.planning.parallel.tensor_parallel import TensorParallel
from lcm.predictor import Predictor
from lcm.tracing import as_graph
from lcm.units import percent

# These two are rules of thumb, since lcm has no measurements of a GPU cluster.
_COMMUNICATOR_BYTES = 400 * 2**20
"""What NCCL allocates for each process group, outside torch's allocator."""
_SLOWDOWN = 1.05
"""Stragglers, and NCCL's kernels sharing the processors, raise the time's upper bound."""

_BROKEN_GRAPHS = "Communication may split the CUDA graphs or rule them out, which is not modelled."
_UNCALIBRATED = (
    "A plan's intervals join those of its ops and collectives. They are not calibrated on clusters."
)


def predict_plan(
    program: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    plan: Plan,
    network: Network | None = None,
    **options: Any,
) -> PlanCost:
    """The cost of `plan`, where `program` is the training step of one microbatch on one device.

    `options` are those of `lcm.predict`, or `predictor`.
    """
    if not isinstance(plan, Plan):
        raise LcmError(f"plan must be a Plan, such as Plan(data=8), not {plan!r:.60}.")
    planner = _planner(program, args, kwargs, network, options)
    cost = planner.cost(plan)
    if not cost.fits and planner.fits_if_expandable(cost):
        return replace(cost, reasons=(*cost.reasons, EXPANDABLE_HELPS))
    return cost


def search_plans(
    program: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    devices: int,
    global_batch: int | None = None,
    bucket_mib: float | Literal["auto"] | None = None,
    network: Network | None = None,
    **options: Any,
) -> list[PlanCost]:
    """The plans for so many devices that fit, and that no other beats in both time and memory; fastest first.

    Every plan takes `global_batch` samples a step, by default the program's batch for each device. It is an
    error if nothing fits.
    """
    check_count("devices", devices, MOST_DEVICES)
    planner = _planner(program, args, kwargs, network, options)
    plans = list(planner.plans(devices, _microbatch_count(planner.graph, devices, global_batch), bucket_mib))
    if not plans:
        raise LcmError(
            f"No plan spreads a global batch of {global_batch} over {devices} devices. "
            f"Use a multiple of {devices * (planner.graph.batch_size or 1)}."
        )
    costs = [planner.cost(plan) for plan in plans]
    if not any(cost.fits for cost in costs):
        leanest = max(costs, key=lambda cost: cost.headroom_bytes.low)
        advice = "Use more devices, a smaller batch or checkpointing."
        raise LcmError(
            f"Nothing fits on {devices} x {leanest.device}: the leanest plan ({leanest.plan}) "
            f"{fit_clause(leanest.headroom_bytes)}. "
            f"{EXPANDABLE_HELPS if planner.fits_if_expandable(leanest) else advice}"
        )
    return pareto_set(cost for cost in costs if cost.fits)


def pareto_set(costs: Iterable[PlanCost]) -> list[PlanCost]:
    kept: list[PlanCost] = []
    for cost in sorted(costs, key=lambda cost: (cost.time_ms.value, cost.peak_memory_bytes.value)):
        if not kept or cost.peak_memory_bytes < kept[-1].peak_memory_bytes:
            kept.append(cost)
    return kept


class Planner:
    """Costs the plans of one step. The predictor is asked once for each tensor-parallel degree."""

    def __init__(self, graph: Graph, predictor: Predictor, network: Network) -> None:
        phases = {node.phase for node in graph.nodes}
        if not {"forward", "backward"} <= phases or all(s.kind != "gradient" for s in graph.storages):
            raise LcmError("A parallel plan needs a training step. Trace it with train=True (--train).")
        if any(collective_kind(node.op) for node in graph.nodes):
            raise LcmError("A parallel plan starts from one device's step. Use simulate() on this graph.")
        self.graph, self.predictor, self._network = graph, predictor, network
        self._tensor_parallel = TensorParallel(graph)
        self._context = context(predictor.device, graph)
        self._shards: dict[int, tuple[Layers, PlanMemory]] = {}

    def plans(
        self, devices: int, microbatches: int, bucket_mib: float | Literal["auto"] | None
    ) -> Iterator[Plan]:
        """Every plan that runs this many microbatches in all. Tensor groups stay within a machine."""
        for tensor in _divisors(devices, self._network.devices_per_machine):
            if self._tensor_parallel.largest_degree % tensor:
                continue
            for pipeline in _divisors(devices // tensor, len(self._shard(tensor)[0].names)):
                data = devices // (tensor * pipeline)
                if microbatches % data:
                    continue
                plan = Plan(data=data, tensor=tensor, pipeline=pipeline, microbatches=microbatches // data)
                yield replace(plan, bucket_mib=bucket_mib) if data > 1 else plan
                if data > 1:
                    yield replace(plan, fsdp=True)

    def cost(self, plan: Plan) -> PlanCost:
        layers, memory = self._shard(plan.tensor)
        if plan.pipeline > len(layers.names):
            raise LcmError(f"The program has {len(layers.names)} layers, too few for {plan.pipeline} stages.")
        device, split = self.predictor.device, layers.stages(plan.pipeline)
        timer = PlanTimer(layers, split, plan, device, self._network)
        sizes = (None, *CANDIDATE_MIB) if plan.bucket_mib == "auto" else (plan.bucket_mib,)
        steps = {mib: timer.step(mib) for mib in sizes}
        bucket_mib = min(steps, key=lambda mib: timeline.expected(steps[mib]))

        single = layers.cost
        assert single.time_ms is not None
        time_ms = timeline.elapsed(steps[bucket_mib], joint_source({single.time_ms.source, *timer.sources}))
        reasons = reasons_for_any_placement(single)
        if plan.tensor > 1:
            reasons.append(
                f"Tensor parallelism splits {percent(self._tensor_parallel.split_share)} of the weights."
            )
        if plan.devices > 1:
            time_ms = replace(time_ms, high=time_ms.high * _SLOWDOWN)
            reasons += [*timer.reasons, _UNCALIBRATED]
            reasons += [_BROKEN_GRAPHS] if self.graph.step.cuda_graphs else []
        if too_wide := time_ms.relative_half_width > self.predictor.tolerance:
            reasons.insert(
                0, f"The time's interval is wider than the tolerance of ±{percent(self.predictor.tolerance)}."
            )

        stages = []
        width = plan.data * plan.tensor
        for index, own in enumerate(split):
            held = memory.holdings(own, plan.pipeline - 1 - index, plan)
            peak, reserved = memory.peak(held), memory.reserved(held)
            if (left := self._headroom(plan, reserved)).low < 0:  # Then the allocator's cache gives way.
                left = self._headroom(plan, memory.least(held))
            buckets = tuple(
                Bucket(sum(gradient.size_bytes for gradient in bucket), tuple(g.name for g in bucket))
                for bucket in timer.buckets(index, bucket_mib)
            )
            devices = range(index * width, (index + 1) * width)
            names = tuple(layers.names[own.start : own.stop])
            stages.append(Stage(devices, names, peak, reserved, left, buckets))
        return PlanCost(
            plan=replace(plan, bucket_mib=bucket_mib),
            device=device,
            time_ms=time_ms,
            exposed_communication_ms=timeline.exposed(
                steps[bucket_mib], joint_source(timer.sources or {"analytic"})
            ),
            stages=tuple(stages),
            batch_size=self.graph.batch_size and self.graph.batch_size * plan.data * plan.microbatches,
            uncertain=single.uncertain or too_wide,
            reasons=tuple(reasons),
            bundle_hash=single.bundle_hash,
            compile_mode=single.compile_mode,
        )

    def fits_if_expandable(self, cost: PlanCost) -> bool:
        """Whether a plan that does not fit would do so with expandable segments."""
        if self.predictor.expandable_segments or self._headroom(cost.plan, cost.peak_memory_bytes).low < 0:
            return False
        predictor = self.predictor.with_options(expandable_segments=True, fallback="never")
        return Planner(self.graph, predictor, self._network).cost(cost.plan).fits

    def _shard(self, degree: int) -> tuple[Layers, PlanMemory]:
        largest = self._tensor_parallel.largest_degree
        if largest % degree:
            why = f"the degree must divide {largest}, as its heads and features do"
            raise LcmError(
                f"The program cannot be split over {degree} devices by tensors: "
                f"{why if largest > 1 else 'it has no pair of linear layers that can be'}."
            )
        if degree not in self._shards:
            graph, predictor = self.graph, self.predictor
            if degree > 1:
                graph = self._tensor_parallel.shard(degree)
                predictor = predictor.with_options(fallback="never")
            layers = layers_of(graph, predictor.predict(graph))
            self._shards[degree] = layers, PlanMemory(layers)
        return self._shards[degree]

    def _headroom(self, plan: Plan, needed: Estimate) -> Estimate:
        device = self.predictor.device
        groups = sum(degree > 1 for degree in (plan.data, plan.tensor, plan.pipeline))
        communicator_bytes = groups * _COMMUNICATOR_BYTES if device.kind == "cuda" else 0
        capacity_bytes = self.predictor.memory_limit_bytes or device.memory_bytes
        return headroom(capacity_bytes - communicator_bytes, self._context, needed)


def _planner(
    program: Any, args: Any, kwargs: Any, network: Network | None, options: Mapping[str, Any]
) -> Planner:
    predictor, step = split_options(options)
    if not isinstance(program, Graph):
        step.setdefault("train", True)
    return Planner(as_graph(program, args, kwargs, predictor.device, **step), predictor, network or Network())


def _microbatch_count(graph: Graph, devices: int, global_batch: int | None) -> int:
    if global_batch is None:
        return devices
    check_count("global_batch", global_batch)
    if not graph.batch_size:
        raise LcmError("The program's batch size is not known, so leave out global_batch.")
    if global_batch % graph.batch_size:
        raise LcmError(
            f"The global batch {global_batch} is no multiple of the traced batch {graph.batch_size}."
        )
    return global_batch // graph.batch_size


def _divisors(number: int, largest: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, largest) + 1) if number % divisor == 0]
