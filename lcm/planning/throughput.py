"""From a step's time to its throughput, its use of the GPU's FLOPs, and the hours and money of a job."""

import math
from dataclasses import dataclass

from lcm.analytic.roofline import peak_flops_per_ms, precision_of
from lcm.analytic.work import work_of
from lcm.cost import Estimate
from lcm.devices import DeviceSpec
from lcm.errors import LcmError
from lcm.graph import Graph
from lcm.planning.arguments import check_amount

_MS_AN_HOUR = 3.6e6


@dataclass(frozen=True)
class JobSize:
    """So many samples or tokens. Without either, there is no job."""

    samples: float | None = None
    tokens: float | None = None

    def __post_init__(self) -> None:
        if self.samples is not None and self.tokens is not None:
            raise LcmError("Give the job's size in samples or in tokens, not both.")
        check_amount("samples" if self.tokens is None else "tokens", self.samples or self.tokens or 0)

    def check_price(self, name: str, price: float) -> None:
        if self.samples is None and self.tokens is None:
            raise LcmError("Prices need the job's size. Give it in samples or in tokens.")
        check_amount(name, price)

    def hours(self, time_ms: Estimate, step_samples: int | None, step_tokens: int | None) -> Estimate | None:
        job, per_step = (self.samples, step_samples) if self.tokens is None else (self.tokens, step_tokens)
        if job is None:
            return None
        if not per_step:
            lacking, instead = ("batch size", "tokens") if self.tokens is None else ("token ids", "samples")
            raise LcmError(
                f"lcm finds no {lacking} in the program's inputs. Try the job's size in {instead}."
            )
        return time_ms * (math.ceil(job / per_step) / _MS_AN_HOUR)


def tokens_of(graph: Graph) -> int | None:
    """The tokens of a batch: the ids for the largest embedding that an input feeds, or for the first."""
    lookups = [node for node in graph.nodes if node.name == "aten.embedding"]
    fed = [node for node in lookups if graph.storages[node.inputs[1]].kind == "input"] or lookups[:1]
    return max(fed, key=lambda node: node.op.inputs[0].numel).op.inputs[1].numel if fed else None


def over(amount: float | None, time: Estimate | None) -> Estimate | None:
    """`amount` divided by `time`."""
    if not amount or time is None or not time.low:
        return None
    return Estimate(amount / time.value, amount / time.high, amount / time.low, time.source)


def per_second(count: int | None, time_ms: Estimate | None) -> Estimate | None:
    return over(count and 1e3 * count, time_ms)


def ideal_ms(graph: Graph, device: DeviceSpec) -> float:
    """The time of one batch's matrix FLOPs at the datasheet's rates. Over the real time, it gives the MFU.

    Each product counts once, and once more for each factor that needs a gradient. Recomputation is left
    out.
    """
    trained = {s.name.removesuffix(".grad") for s in graph.storages if s.kind == "gradient"}
    needing = {n for n, s in enumerate(graph.storages) if s.kind == "parameter" and s.name in trained}
    total_ms = 0.0
    for node in graph.nodes:
        if node.phase not in ("forward", "loss"):
            continue
        ranks = [len(spec.shape) for n, spec in zip(node.inputs, node.op.inputs, strict=True) if n in needing]
        if ranks:
            needing.update(node.written)
        if (work := work_of(node.op)).matrix_flops:
            rate = peak_flops_per_ms(device, precision_of(work, device, graph.step))
            total_ms += work.matrix_flops * (1 + min(sum(rank > 1 for rank in ranks), 2)) / rate
    return total_ms
