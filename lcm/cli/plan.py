"""`lcm plan`: training on several GPUs."""

import dataclasses
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from lcm.cli.options import DeviceOption, JsonOption, PredictorOptions, ProgramArgument, ProgramOptions
from lcm.errors import LcmError
from lcm.files import expanded

if TYPE_CHECKING:
    from lcm.planning.parallel.plan import PlanCost

FORMAT = "lcm-plans"
VERSION = 1


@dataclass(frozen=True)
class PlanOptions:
    """The fields of one `Plan`."""

    data: Annotated[int | None, Option(min=1, help="Cost one plan: its replicas.")] = None
    tensor: Annotated[int | None, Option(min=1, help="Cost one plan: its tensor-parallel degree.")] = None
    pipeline: Annotated[int | None, Option(min=1, help="Cost one plan: its pipeline stages.")] = None
    fsdp: Annotated[bool, Option("--fsdp", help="Cost one plan: FSDP in place of DDP.")] = False
    microbatches: Annotated[
        int | None, Option(min=1, help="Cost one plan: batches a step on each replica.")
    ] = None


@dataclass(frozen=True)
class NetworkOptions:
    """The fields of a `Network`."""

    devices_per_machine: Annotated[int | None, Option(min=1, help="Default: 8.")] = None
    within_gb_s: Annotated[
        float | None, Option(help="The link within a machine. Default: the GPU's own.")
    ] = None
    within_latency_us: Annotated[float | None, Option(help="Its latency.")] = None
    between_gb_s: Annotated[float | None, Option(help="Each GPU's link to other machines. Default: 25.")] = (
        None
    )
    between_latency_us: Annotated[float | None, Option(help="Its latency. Default: 15.")] = None


def command(
    program: ProgramArgument,
    device: DeviceOption,
    options: ProgramOptions,
    one: PlanOptions,
    links: NetworkOptions,
    predicting: PredictorOptions,
    devices: Annotated[
        int | None, Option("--devices", "--gpus", "-n", min=1, help="Search the plans for this many devices.")
    ] = None,
    global_batch: Annotated[
        int | None, Option(min=1, help="The samples of one step. Default: --batch for each device.")
    ] = None,
    bucket_mib: Annotated[str | None, Option(metavar="MIB", help="DDP's bucket_cap_mb, or auto.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Search DDP, FSDP, tensor-parallel and pipeline plans for a training step. --batch is one microbatch."""
    fields, buckets = _given(one), _bucket_mib(bucket_mib)
    for name, value in {**_given(links), "bucket_mib": buckets}.items():
        if isinstance(value, int | float) and value > 0 and not 1e-18 < value < 1e18:
            raise LcmError(f"--{name.replace('_', '-')} is out of range: {value!r:.40}. Check its unit.")
    if not fields and devices is None:
        raise LcmError(
            "Give --devices N to search the plans, or --data, --tensor and --pipeline to cost one."
        )
    if fields and global_batch is not None:
        raise LcmError("--global-batch is for a search. One plan takes --microbatches.")

    from lcm.planning import Network, Plan, predict_plan, search_plans

    network, plan = Network(**_given(links)), Plan(**fields, bucket_mib=buckets)
    if fields and devices is not None:
        if one.data is None:
            plan = dataclasses.replace(plan, data=max(devices // plan.devices, 1))
        if plan.devices != devices:
            raise LcmError(f"That plan takes {plan.devices} devices, not {devices}.")
    predictor = predicting.predictor(device)
    if not expanded(program).is_file():  # A saved graph has its step options already.
        options = dataclasses.replace(options, train=True)
    graph = options.graph(program, predictor.device)
    shared: dict[str, Any] = {"network": network, "predictor": predictor}
    if fields or devices is None:
        costs = [predict_plan(graph, plan=plan, **shared)]
    else:
        costs = search_plans(graph, devices=devices, global_batch=global_batch, bucket_mib=buckets, **shared)
    if as_json:
        plans = [cost.to_dict() for cost in costs]
        print(json.dumps({"format": FORMAT, "version": VERSION, "plans": plans}, indent=2))
    else:
        print(costs[0] if fields else _text(graph.name, costs))


def _given(group: PlanOptions | NetworkOptions) -> dict:
    return {name: value for name, value in vars(group).items() if value is not None and value is not False}


def _bucket_mib(text: str | None) -> float | Literal["auto"] | None:
    if text is None:
        return None
    try:
        return "auto" if text.lower() == "auto" else float(text)
    except ValueError:
        raise LcmError(f"--bucket-mib takes a number or auto, not {text!r}.") from None


def _text(name: str, costs: list["PlanCost"]) -> str:
    from lcm.cost.summary import mode_text
    from lcm.text import notes, printable, table
    from lcm.units import duration, size

    first = costs[0]
    title = f"{name} on {first.plan.devices:,} x {first.device}, {mode_text(first.compile_mode)}"
    title += f", {first.batch_size:,} samples a step" if first.batch_size else ""
    rows = [("plan", "step", "exposed communication", "peak memory")]
    rows += [
        (str(c.plan), duration(c.time_ms), duration(c.exposed_communication_ms), size(c.peak_memory_bytes))
        for c in costs
    ]
    reasons = dict.fromkeys(reason for cost in costs for reason in cost.reasons)
    return "\n\n".join(filter(None, [printable(title), table(rows), notes(list(reasons))]))
