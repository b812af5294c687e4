"""A model to serve: read from its files, traced once, and kept for the questions that follow."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch

from lcm.analytic.work.formats import format_of, read_format
from lcm.errors import LcmError, first_line
from lcm.graph import Graph, Target
from lcm.planning.serving.dissection import Dissection, Trace, holds_experts
from lcm.planning.serving.kernels import Anatomy, Attention, Experts, Kernel, Linear
from lcm.tracing.options import read_options
from lcm.tracing.tracer import trace
from lcm.workloads.programs import config_files, hugging_face, hugging_face_inputs, stored_formats
from lcm.workloads.programs.program import Build

ModelLike = Any
"""A config.json or its folder, a name on the Hub, a model type, or a config or model of transformers."""

_PRIMES = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59)
_TRACED_TOKENS = 64
_LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
_UNQUANTISED = ("none", "bf16", "fp16", "bfloat16", "float16")
_OF_TRANSFORMERS = (
    "The config names no dtype",
    "The model's files ask for",
    "transformers runs",
    "Its state-",
)
"""The starts of remarks on how transformers would run the model, which do not hold in an engine."""


@dataclass(frozen=True, eq=False)
class ServedModel:
    name: str
    anatomy: Anatomy
    most_tokens: int | None
    """The length that the model was made for."""
    caches_fp8: bool
    """Its files ask for a KV cache in fp8."""
    remarks: tuple[str, ...]
    requantized: bool = False
    """Its weights are in another format than its files say."""

    @cached_property
    def formats(self) -> tuple[str, ...]:
        """Of its quantised weights, with the one that most of them have first."""
        weights: dict[str, int] = {}
        for _, kernel in self.anatomy.kernels:
            if isinstance(kernel, Linear | Experts) and kernel.format != "bf16":
                count = kernel.inner * kernel.columns if isinstance(kernel, Linear) else _weights_of(kernel)
                weights[kernel.format] = weights.get(kernel.format, 0) + count
        return tuple(sorted(weights, key=lambda format: -weights[format]))


def served_model(model: ModelLike) -> ServedModel:
    config = getattr(model, "config", model)
    if hasattr(config, "to_json_string"):
        name = getattr(config, "name_or_path", "") or config.model_type
        return _from_text(name, config.to_json_string(use_diff=False))
    if not isinstance(model, str | os.PathLike):
        raise LcmError(
            "The model to serve is the path of a config.json, a name on the Hub or a config of transformers, "
            f"not a {type(model).__name__}."
        )
    name = os.fspath(model).strip()
    name = name[3:].strip() if name.lower().startswith("hf:") else name
    return _from_name(name, tuple(_file_versions(name)))


def read_quantization(quantization: object) -> str | None:
    """None keeps what the model's files say, and "bf16" stands for no quantisation."""
    if quantization is None or quantization == "":
        return None
    return "bf16" if str(quantization).strip().lower() in _UNQUANTISED else read_format(quantization)


@lru_cache(maxsize=32)
def quantized(model: ServedModel, format: str | None) -> ServedModel:
    """The model as its published checkpoints in that format usually are."""
    if format is None or (model.formats or ("bf16",))[0].startswith(format):  # fp8_block is a kind of fp8.
        return model
    kernels = model.anatomy.kernels
    spares_attention = format_of(format).weight_bits < 8 and any(isinstance(k, Experts) for _, k in kernels)
    roles = ("mlp",) if spares_attention else ("mlp", "attention")

    def changed(kernel: Kernel) -> Kernel:
        if isinstance(kernel, Linear):
            return replace(kernel, format=format if kernel.role in roles else "bf16")
        return replace(kernel, format=format) if isinstance(kernel, Experts) else kernel

    remark = f"Its attention stays in 16 bits, as in most {format} checkpoints of a mixture of experts."
    anatomy = replace(model.anatomy, kernels=tuple((path, changed(kernel)) for path, kernel in kernels))
    remarks = (*model.remarks, *[remark] * spares_attention)
    return replace(model, anatomy=anatomy, remarks=remarks, caches_fp8=False, requantized=True)


def _weights_of(experts: Experts) -> int:
    return experts.count * experts.hidden * experts.width * (2 + experts.gated)


def _file_versions(name: str) -> Iterator[tuple[Any, ...]]:
    """They key the cache, so that an edited file is read again."""
    if config_files.is_path(name):
        config = config_files.find(name, (), ()).absolute()
        for path in filter(Path.is_file, (config, *(config.parent / file for file in stored_formats.FILES))):
            yield path, path.stat().st_mtime_ns, path.stat().st_size


@lru_cache(maxsize=16)
def _from_name(name: str, versions: tuple[Any, ...]) -> ServedModel:
    fields, folder = hugging_face.read(name)
    is_local = folder is not None and config_files.is_path(name)
    shown = folder.absolute().name if is_local and folder and Path(name).suffix != ".json" else name
    return _load(shown, fields, folder)


@lru_cache(maxsize=16)
def _from_text(name: str, text: str) -> ServedModel:
    return _load(name, json.loads(text), None)


def _load(name: str, fields: Mapping[str, Any], folder: Path | None) -> ServedModel:
    try:
        program = hugging_face.from_config(fields, Build(), folder)
        model = program.model
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise LcmError(
                f"{name} is a {type(model).__name__}, and lcm serves only decoders that generate text. "
                "For other models, use `lcm predict`."
            )
        with config_files.offline():
            anatomy = _anatomy(model, program.quantization or {})
    except LcmError:
        raise
    except Exception as error:
        raise LcmError(f"{name} could not be built: {type(error).__name__}: {first_line(error)}") from error
    remarks = [
        each for each in program.remarks if not each.startswith(_OF_TRANSFORMERS) and "--images" not in each
    ]
    if any("visual" in path or "vision" in path for path, _ in model.named_modules()):
        remarks.append("The prompts are taken to be text. The vision tower takes memory and no time.")
    most_tokens = _most_tokens(model.config.get_text_config())
    return ServedModel(name, anatomy, most_tokens, stored_formats.caches_fp8(fields, folder), tuple(remarks))


def _most_tokens(config: Any) -> int | None:
    stated = next(filter(None, (getattr(config, name, None) for name in _LENGTH_FIELDS)), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(original * (rope.get("factor") or 1)))
    return stated


def _anatomy(model: Any, formats: Mapping[str, str]) -> Anatomy:
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    for path, module in modules.items():
        if holds_experts(path, module):
            module.forward = _stand_in_for_experts
    config = model.config.get_text_config()
    sizes = {size for weight in parameters.values() for size in weight.shape}
    batch = next((prime for prime in _PRIMES if all(size % prime for size in sizes)), _PRIMES[-1])
    tokens = (
        getattr(config, "chunk_size", None) or getattr(config, "mamba_chunk_size", None) or _TRACED_TOKENS
    )
    tokens = min(tokens, (_most_tokens(config) or tokens + 2) - 2)

    prefill, cache = _trace(model, Build(batch=batch, seq=tokens))
    layers = dict(enumerate(getattr(cache, "layers", ())))
    caches = {index: kept for index, layer in layers.items() if (kept := _kept_by(layer))}
    states = {index: _state_bytes(layer) // batch for index, layer in layers.items()}
    vocabulary = max(getattr(model.get_output_embeddings(), "out_features", 0), 0) or config.vocab_size
    stateful = frozenset(index for index, size in states.items() if size)
    dissection = Dissection(Trace(prefill, batch, tokens, modules, formats, caches, stateful, vocabulary))
    decode = _trace(model, Build(batch=batch, context=tokens))[0] if dissection.untreated else None
    return Anatomy(
        kernels=dissection.kernels(decode),
        other_weights=sum(
            each.numel() for name, each in parameters.items() if name not in dissection.multiplied
        ),
        other_cache=tuple(kept for index, kept in caches.items() if index not in dissection.cached_layers),
        state_bytes=sum(states.values()),
        batch=batch,
        traced_tokens=tokens,
    )


def _stand_in_for_experts(states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """One op in place of transformers' many, since the engine's kernel is known from the weights' shapes."""
    return states.clone()


def _trace(model: Any, build: Build) -> tuple[Graph, Any]:
    """The graph of a step, and the cache that it leaves."""
    inputs = hugging_face_inputs.make(model, model.dtype, build, lambda remark: None) | {"use_cache": True}
    outputs: list[Any] = []
    with model.register_forward_hook(lambda module, args, output: outputs.append(output)):
        graph = trace(model, (), inputs, Target("cuda", (8, 0)), read_options(False, None, None, None, False))
    return graph, hugging_face_inputs.cache_in(outputs[-1])


def _kept_by(layer: Any) -> Attention | None:
    keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
    if not isinstance(keys, torch.Tensor) or keys.dim() != 4:
        return None
    window = getattr(layer, "sliding_window", 0) if getattr(layer, "is_sliding", False) else 0
    value_size = values.shape[-1] if isinstance(values, torch.Tensor) and values is not keys else 0
    return Attention(keys.shape[1], keys.shape[1], keys.shape[-1], value_size, window)


def _state_bytes(layer: Any) -> int:
    held = [getattr(layer, name, None) for name in ("conv_states", "recurrent_states")]
    tensors = [
        each
        for one in held
        for each in (one.values() if isinstance(one, dict) else one if isinstance(one, list) else [one])
    ]
    return sum(each.numel() * each.element_size() for each in tensors if isinstance(each, torch.Tensor))
