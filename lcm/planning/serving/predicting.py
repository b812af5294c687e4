"""`planning.predict_serving`: from the user's question to a deployment, and from that to the answer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

from lcm.cost import Estimate
from lcm.devices import DeviceSpec
from lcm.errors import LcmError, unknown
from lcm.planning.arguments import check_amount, check_count, split_options
from lcm.planning.serving.answer import ServingCost
from lcm.planning.serving.calls import Layout
from lcm.planning.serving.deployment import Deployment, StepCost
from lcm.planning.serving.engines import default_engine, read_engine
from lcm.planning.serving.latency import MOST_CLIENTS, MOST_TOKENS, Load, service_of
from lcm.planning.serving.models import ModelLike, ServedModel, quantized, read_quantization, served_model
from lcm.planning.serving.replica import MOST_GPUS, Replica, gpu_counts
from lcm.predictor import Predictor
from lcm.units import size

_KV_DTYPES = {
    **dict.fromkeys(["bf16", "bfloat16", "fp16", "float16", "half"], False),
    **dict.fromkeys(["fp8", "fp8_e4m3", "fp8_e5m2", "float8_e4m3fn", "float8_e5m2"], True),
}
_UNSURE_SPREAD = math.log(1.6)
_SECONDS_AN_HOUR = 3600


@dataclass(frozen=True)
class EngineSettings:
    """What the user sets of an engine. None leaves the engine's own default."""

    engine: str = "vllm"
    kv_dtype: Any = None
    max_batched_tokens: int | None = None
    max_sequences: int | None = None
    memory_share: float | None = None

    def __post_init__(self) -> None:
        read_engine(self.engine)
        self._asks_fp8()
        for name, most in (("max_batched_tokens", MOST_TOKENS), ("max_sequences", MOST_CLIENTS)):
            if (count := getattr(self, name)) is not None:
                check_count(name, count, most)
        share = self.memory_share
        if share is not None and (
            isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1
        ):
            raise LcmError(f"memory_share must be above 0 and at most 1, such as 0.9, not {share!r:.40}.")

    def deploy(
        self, model: ServedModel, predictor: Predictor, gpus: int, expert_parallel: int = 1
    ) -> Deployment:
        device = predictor.device
        if device.kind != "cuda":
            raise LcmError(
                f"Serving is costed for GPUs only, not for the {device}. `lcm devices` lists them."
            )
        check_count("gpus", gpus)
        check_count("expert_parallel", expert_parallel)
        if gpus > MOST_GPUS:
            raise LcmError(
                f"A replica lies in one machine, so it has at most {MOST_GPUS} GPUs, not {gpus:,}. Use 8."
            )
        names = ("max_batched_tokens", "max_sequences", "memory_share")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        engine = replace(default_engine(read_engine(self.engine), device, gpus), **given)
        asked = self._asks_fp8()
        fp8 = bool(self.fp8_cache_reason(model, device)) if asked is None else asked
        return Deployment(Replica(model, Layout(device, gpus, expert_parallel, fp8)), engine, predictor)

    def fp8_cache_reason(self, model: ServedModel, device: DeviceSpec) -> str | None:
        """Why the cache is in fp8 although the user did not ask for that."""
        if self._asks_fp8() is not None:
            return None
        if model.caches_fp8:
            return "the model's files ask for that"
        formats = {format.partition(":")[0] for format in model.formats}
        if (device.compute_capability or (0, 0))[0] == 10 and any("fp" in format for format in formats):
            return "the engines' recipes for quantised models on Blackwell set that"
        if model.requantized and (
            "nvfp4" in formats or ("fp8" in formats and read_engine(self.engine) == "trtllm")
        ):
            return "ModelOpt's checkpoints in this format ask for that"
        return None

    def _asks_fp8(self) -> bool | None:
        name = str(self.kv_dtype).strip().lower().removeprefix("torch.")
        if self.kv_dtype is None or name in ("auto", ""):
            return None
        if name not in _KV_DTYPES:
            raise unknown("dtype for the KV cache", name, ("bf16", "fp16", "fp8"))
        return _KV_DTYPES[name]


def predict_serving(
    model: ModelLike,
    *,
    prompt_tokens: int,
    output_tokens: int,
    concurrency: int | None = None,
    requests_per_s: float | None = None,
    gpus: int = 1,
    expert_parallel: int = 1,
    engine: str = "vllm",
    quantization: str | None = None,
    kv_dtype: Any = None,
    price: float | None = None,
    requests_per_client: float = 10,
    equal_lengths: bool | None = None,
    max_batched_tokens: int | None = None,
    max_sequences: int | None = None,
    memory_share: float | None = None,
    **options: Any,
) -> ServingCost:
    """The latency, throughput and memory of one replica of a language model in a serving engine.

    `model` is a config.json or its folder, a name on the Hub, or a config of transformers. It is split by
    tensor over `gpus`, and its experts lie in `expert_parallel` groups. `engine` is "vllm", "sglang" or
    "trtllm". `quantization` and `kv_dtype` follow the model's files unless they are given.

    The load is `concurrency` clients, or else `requests_per_s` at random times. Clients start together, and
    each sends `requests_per_client` one after another, as in a load test. With `math.inf` the start has no
    weight. `equal_lengths` says whether all requests have exactly these lengths, or only on average.

    `price` is that of an hour on one GPU. `max_batched_tokens`, `max_sequences` and `memory_share` replace
    the engine's defaults. `options` are `device` and the others of `lcm.Predictor`, or `predictor`.
    """
    if concurrency is None and requests_per_s is None:
        concurrency = 1
    load = Load(prompt_tokens, output_tokens, concurrency, requests_per_s, requests_per_client, equal_lengths)
    settings = EngineSettings(engine, kv_dtype, max_batched_tokens, max_sequences, memory_share)
    if price is not None:
        check_amount("price", price)
    predictor, format = predictor_for(options), read_quantization(quantization)
    served = quantized(served_model(model), format)
    check_length(served, load)
    return answer_of(settings.deploy(served, predictor, gpus, expert_parallel), settings, load, price)


def predictor_for(options: dict[str, Any]) -> Predictor:
    predictor, step = split_options(options)
    if step:
        raise LcmError(f"An engine decides how its steps run. Leave out {', '.join(step)}.")
    return predictor


def check_length(model: ServedModel, load: Load) -> None:
    if (most := model.most_tokens) and load.tokens > most:
        output = load.output_tokens if load.output_tokens < most else most // 2
        raise LcmError(
            f"{model.name} has a length of {most:,} tokens, and a prompt of {load.prompt_tokens:,} with "
            f"{load.output_tokens:,} of output is beyond that. A prompt of {min(most - output, load.prompt_tokens):,} "
            f"with {min(max(most - load.prompt_tokens, output), load.output_tokens):,} of output works."
        )


def answer_of(
    deployment: Deployment, settings: EngineSettings, load: Load, price: float | None
) -> ServingCost:
    replica, cache = deployment.replica, deployment.cache_bytes
    model, layout = replica.model, replica.layout
    most = deployment.requests_in(cache.low, load.tokens)
    answer = partial(
        ServingCost,
        name=model.name,
        device=layout.device,
        gpus=layout.gpus,
        expert_parallel=layout.expert_parallel,
        engine=deployment.engine.name,
        quantization=next(iter(model.formats), None),
        kv_dtype="fp8" if layout.fp8_cache else "bf16" if layout.dtype == "bfloat16" else "fp16",
        prompt_tokens=load.prompt_tokens,
        output_tokens=load.output_tokens,
        concurrency=load.concurrency,
        requests_per_s=load.requests_per_s,
        fits=most > 0,
        max_concurrency=most,
        weight_bytes=replica.weight_bytes,
        cache_bytes=Estimate(*(max(each, 0) for each in (cache.value, cache.low, cache.high)), cache.source),
        request_bytes=round(replica.cache_bytes(load.tokens)),
    )
    if not most:
        return answer(reasons=(_misfit(deployment, settings, load), *model.remarks))

    service = service_of(deployment, load)
    schedule, (below, above) = service.schedule, service.step_spreads
    times, (decode, prefill, _) = deployment.times(schedule), deployment.steps(schedule)
    decode_ms, prefill_ms = schedule.step_ms(times), schedule.step_ms(times, schedule.batches[1].chunk)
    spread = Estimate(1, math.exp(-below), math.exp(above), "predicted")
    rate = service.tokens_per_s
    per_second = 0 if price is None else 1e6 * price * layout.gpus / _SECONDS_AN_HOUR
    reasons = [*_warnings(deployment, settings, load, schedule.running), *service.reasons, *model.remarks]
    return answer(
        reasons=(*reasons, *_assumptions(deployment, load)),
        uncertain=bool(model.anatomy.untreated) or above > _UNSURE_SPREAD or service.ttft_ms.high == math.inf,
        ttft_ms=service.ttft_ms,
        tpot_ms=service.tpot_ms,
        tokens_per_s=rate,
        price_per_million_tokens=None if price is None else per_second / rate,
        decode_parts_ms=_parts(decode, decode_ms),
        prefill_parts_ms=_parts(prefill, prefill_ms),
        _decode=partial(deployment.cost, schedule.batches[0], spread * decode_ms),
        _prefill=partial(deployment.cost, schedule.batches[1], spread * prefill_ms),
    )


def _parts(step: StepCost, step_ms: float) -> dict[str, float]:
    parts = step.parts_ms | {"the host": max(step_ms - step.time_ms, 0)}
    return dict(sorted(parts.items(), key=lambda part: -part[1]))


def _warnings(deployment: Deployment, settings: EngineSettings, load: Load, running: float) -> Iterator[str]:
    """What changes the answer most, or has to be set for it to hold."""
    replica, engine = deployment.replica, deployment.engine
    if untreated := replica.model.anatomy.untreated:
        yield (
            f"lcm has no engine's kernel for {' or '.join(untreated)}, so those layers are costed as traced, in "
            "plain PyTorch. An engine is likely much faster, and the lower bounds leave those layers out."
        )
    if (queued := (load.concurrency or 0) - round(running)) > 0:
        cause = (
            "The engine runs at most" if running == engine.max_sequences else "The KV cache is full at about"
        )
        remedy = (
            ""
            if replica.layout.fp8_cache or running == engine.max_sequences
            else " A cache in fp8 holds more."
        )
        yield f"{cause} {running:,} requests, so {queued:,} queue, and that wait is part of the TTFT.{remedy}"
    if cause := settings.fp8_cache_reason(replica.model, replica.device):
        yield f"The KV cache is taken to be in fp8, since {cause}. Check that yours is, or set kv_dtype to bf16."
    if not engine.chunks and load.prompt_tokens + running > engine.max_batched_tokens:
        yield f"{engine} does not cut prompts into chunks, so raise its max_num_tokens to {load.prompt_tokens + round(running):,}."


def _assumptions(deployment: Deployment, load: Load) -> Iterator[str]:
    engine, longest = deployment.engine, deployment.replica.model.most_tokens
    if engine.name == "vllm" and longest and not deployment.requests_in(deployment.cache_bytes.low, longest):
        yield f"The cache cannot hold the model's full {longest:,} tokens, so vLLM starts only with a lower --max-model-len."
    if (load.concurrency or 0) > 1 and load.requests_per_client != math.inf:
        yield (
            f"The clients start together and send {load.requests_per_client:,} requests each, as in a load test. "
            "The TTFT of a steady load is lower, and requests_per_client=inf gives it."
        )
    yield (
        f"{engine} runs with {engine.max_batched_tokens:,} tokens a step and a memory share of "
        f"{engine.memory_share:.2f}. No prompts share a prefix, and there is no speculative decoding."
    )


def _misfit(deployment: Deployment, settings: EngineSettings, load: Load) -> str:
    replica, cache = deployment.replica, deployment.cache_bytes
    model, gpus = replica.model, replica.layout.gpus
    verdict = "may not fit" if deployment.requests_in(cache.high, load.tokens) else "does not fit"
    each = " on each" * (gpus > 1)
    cause = f"its weights take {size(replica.weight_bytes)}{each}, of {size(deployment.capacity_bytes)}"
    if cache.value > 0:
        cause += f", and leave {size(cache.value)} for a request that needs {size(replica.cache_bytes(load.tokens))}"
    elif replica.weight_bytes < deployment.capacity_bytes:
        cause += f", and {deployment.engine} needs or keeps free the rest"

    def fits(model: ServedModel = model, gpus: int = gpus, settings: EngineSettings = settings) -> bool:
        try:
            other = settings.deploy(model, deployment.predictor, gpus)
        except LcmError:
            return False
        return other.requests_in(other.cache_bytes.low, load.tokens) > 0

    counts = [n for n in gpu_counts(model) if gpus < n <= 8 and n.bit_count() == 1]
    formats = ("fp8", "int4")
    ways = [f"on {n} GPUs" for n in counts if fits(gpus=n)][:1]
    ways += [f"with {format} weights" for format in formats if fits(quantized(model, format))][:1]
    ways += ["with a memory share of 0.95"] * fits(settings=replace(settings, memory_share=0.95))
    ways += ["with a KV cache in fp8"] * fits(settings=replace(settings, kv_dtype="fp8"))
    if not ways:
        ways = [
            f"on {n} GPUs with {f} weights" for f in formats for n in counts if fits(quantized(model, f), n)
        ][:1]
    way_out = (
        f"It fits {', or '.join(ways)}." if ways else "Choose a GPU with more memory, or shorter requests."
    )
    return f"{model.name} {verdict} on {gpus} x {replica.device}: {cause}. {way_out}"
