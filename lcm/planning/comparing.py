"""One program on several GPUs: time, throughput, fit, and the hours and money that a job takes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lcm.cost import Cost, Estimate
from lcm.cost.export import plain
from lcm.devices import DeviceLike, DeviceSpec, resolve_device
from lcm.errors import LcmError
from lcm.graph import Graph
from lcm.planning.arguments import check_amount, split_options
from lcm.predictor import Predictor
from lcm.tracing import as_graph

_MS_AN_HOUR = 3.6e6


@dataclass(frozen=True)
class Quote:
    """What the program costs on one device. A field that is not known, or was not asked for, is None."""

    device: DeviceSpec
    cost: Cost | None = None
    samples_per_s: Estimate | None = None
    tokens_per_s: Estimate | None = None
    hours: Estimate | None = None
    """The length of the whole job. If the step does not fit the device, this and `money` are None."""
    money: Estimate | None = None
    """The price of the whole job, in the currency of `prices`."""
    error: str | None = None
    """Why the program cannot run on this device."""

    def to_dict(self) -> dict[str, Any]:
        estimates = {
            name: getattr(self, name) for name in ("samples_per_s", "tokens_per_s", "hours", "money")
        }
        return {
            "device": self.device.name,
            **{name: plain(estimate) for name, estimate in estimates.items()},
            "error": self.error,
            "cost": self.cost and self.cost.to_dict(ops=False),
        }


def compare(
    program: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    devices: Iterable[DeviceLike],
    samples: float | None = None,
    tokens: float | None = None,
    prices: Mapping[Any, float] | None = None,
    **options: Any,
) -> list[Quote]:
    """One quote for each of `devices`, in their order. `options` are those of `lcm.predict`, or `predictor`.

    The job is so many `samples` or `tokens`, and `prices` has what an hour on each device costs.
    """
    if "device" in options:
        raise LcmError("compare takes devices=[...], not device.")
    specs = resolve_devices(devices)
    predictor, step = split_options({**options, "device": specs[0]})
    trace = partial(as_graph, program, args, kwargs, **step)
    return quotes(lambda on: trace(device=on.device), specs, predictor, samples, tokens, prices)


def resolve_devices(devices: Iterable[DeviceLike]) -> list[DeviceSpec]:
    listed = [devices] if isinstance(devices, str) or not isinstance(devices, Iterable) else list(devices)
    if not listed:
        raise LcmError("Name the devices to compare. `lcm devices` lists them.")
    return list(dict.fromkeys(map(resolve_device, listed)))


def quotes(
    graph_on: Callable[[Predictor], Graph],
    devices: list[DeviceSpec],
    predictor: Predictor,
    samples: float | None,
    tokens: float | None,
    prices: Mapping[Any, float] | None,
) -> list[Quote]:
    """A device on which the program fails is reported as such, unless it fails on all."""
    if samples is not None and tokens is not None:
        raise LcmError("Give the job's size in samples or in tokens, not both.")
    if prices and samples is None and tokens is None:
        raise LcmError("Prices need the job's size. Give it in samples or in tokens.")
    check_amount("samples" if tokens is None else "tokens", samples or tokens or 0)
    hourly = {resolve_device(name): price for name, price in (prices or {}).items()}
    for device, price in hourly.items():
        check_amount(f"The price of the {device}", price)
        if device not in devices:
            raise LcmError(f"The {device} has a price, but is not among the devices to compare.")

    found = []
    for device in devices:
        here = predictor.with_options(device=device)
        try:
            graph = graph_on(here)
            cost = here.predict(graph)
        except LcmError as error:
            found.append(Quote(device, error=str(error)))
        else:
            found.append(_quote(device, graph, cost, samples, tokens, hourly.get(device)))
    if all(quote.error for quote in found):
        raise LcmError(found[0].error)
    return found


def _quote(
    device: DeviceSpec,
    graph: Graph,
    cost: Cost,
    samples: float | None,
    tokens: float | None,
    price: float | None,
) -> Quote:
    step_tokens = _tokens(graph)
    job, per_step = (samples, graph.batch_size) if tokens is None else (tokens, step_tokens)
    if job is not None and not per_step:
        lacking, instead = ("batch size", "tokens") if tokens is None else ("token ids", "samples")
        raise LcmError(f"lcm finds no {lacking} in the program's inputs. Try the job's size in {instead}.")
    hours = None
    if job is not None and per_step and cost.time_ms is not None and cost.fits:
        hours = cost.time_ms * (math.ceil(job / per_step) / _MS_AN_HOUR)
    money = None if hours is None or price is None else hours * price
    rates = _rate(graph.batch_size, cost.time_ms), _rate(step_tokens, cost.time_ms)
    return Quote(device, cost, *rates, hours, money)


def _tokens(graph: Graph) -> int | None:
    """The tokens of a step: the ids given to the largest embedding that an input feeds, or to the first."""
    lookups = [node for node in graph.nodes if node.name == "aten.embedding"]
    fed = [node for node in lookups if graph.storages[node.inputs[1]].kind == "input"] or lookups[:1]
    return max(fed, key=lambda node: node.op.inputs[0].numel).op.inputs[1].numel if fed else None


def _rate(count: int | None, time_ms: Estimate | None) -> Estimate | None:
    if not count or time_ms is None or not time_ms.low:
        return None
    work = 1e3 * count
    return Estimate(work / time_ms.value, work / time_ms.high, work / time_ms.low, time_ms.source)
