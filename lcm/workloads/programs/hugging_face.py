"""Models of the transformers library, from a config alone."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lcm.errors import LcmError, first_line, require, unknown
from lcm.files import read_json
from lcm.tracing.options import read_dtype
from lcm.workloads.programs import hugging_face_inputs
from lcm.workloads.programs.adapting import adapted, any_loss
from lcm.workloads.programs.program import Build, Program
from lcm.workloads.weightless import weightless

_MAX_CONFIG_BYTES = 16 * 2**20
# Each of these is built as Python objects, one by one. The limits are far above any published model's.
_MOST = {
    r"(.*_)?(layers|n_layer|depths?)|(n|num)_(.*_)?(layer|blocks)": 5_000,
    r"(n|num)_(.*_)?experts": 2**20,
    r"num_labels": 2**22,
}
# For a config that names no architecture: the first of these that its model type has.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC")


def load(name: str, build: Build) -> Program:
    """`name` is a config file or its folder, a model type such as "llama", or a name on the Hub."""
    return from_config(_read_config(name), build)


def from_config(fields: Mapping[str, Any], build: Build) -> Program:
    """`fields` are those of a config.json."""
    transformers = require("transformers", "models")
    known, settings = transformers.CONFIG_MAPPING, dict(fields)
    if not isinstance(model_type := settings.get("model_type"), str):
        raise LcmError('The config has no "model_type". Give the config.json of a transformers model.')
    if model_type not in known:
        hint = (
            "lcm runs no code from the Hub: upgrade transformers, or build the model in a file.py:function."
        )
        raise unknown("model type", model_type, known.keys(), hint)
    if settings.pop("quantization_config", None) and not build.dtype:
        raise LcmError(
            "The config is of a quantised model, which lcm cannot build from a config. "
            "Pass --dtype bf16 for the unquantised model, or build it in a file.py:function."
        )
    _check_sizes(settings)
    config = known[model_type].from_dict(settings)
    dtype = read_dtype(build.dtype or config.dtype or torch.float32)
    with weightless():
        model = _architecture(transformers, config)._from_config(config, dtype=dtype)
    model.train(build.train)
    kwargs = hugging_face_inputs.make(model, dtype, build)
    if build.train and "use_cache" in inspect.signature(model.forward).parameters:
        kwargs["use_cache"] = False
    # The model has its dtype already, and keeps some parts in float32 on purpose.
    return adapted(
        Program(model, (), kwargs, None if "labels" in kwargs else any_loss), replace(build, dtype=None)
    )


def _check_sizes(value: object, key: str = "") -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            _check_sizes(item, str(name))
    elif isinstance(value, list):
        for item in value:
            _check_sizes(item, key)
    elif isinstance(value, int | float):
        for pattern, most in _MOST.items():
            if value > most and re.fullmatch(pattern, key):
                raise LcmError(
                    f"The config has {key} = {value:,}, and lcm builds at most {most:,}. Lower it."
                )


def _read_config(name: str) -> dict[str, Any]:
    transformers = require("transformers", "models")
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and path.suffix.lower() != ".json":
        if name.lower() in transformers.CONFIG_MAPPING:
            return {"model_type": name.lower()}
        path = _download_config(name, list(transformers.CONFIG_MAPPING.keys()))
    fields = read_json(path, "config", _MAX_CONFIG_BYTES)
    if not isinstance(fields, dict):
        raise LcmError(f"{path} is not the config.json of a transformers model.")
    return fields


def _download_config(name: str, model_types: list[str]) -> Path:
    try:
        return Path(require("huggingface_hub", "models").hf_hub_download(name, "config.json"))
    except Exception as error:
        hint = (
            f"Its config could not be had from the Hub ({type(error).__name__}: {first_line(error)[:80]}). "
            "Give the path of a config.json, or log in for a gated model."
        )
        raise unknown("model", name, () if "/" in name else model_types, hint) from error


def _architecture(transformers: Any, config: Any) -> Any:
    if config.architectures:
        found = getattr(transformers, str(config.architectures[0]), None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            names = [name for name in dir(transformers) if "For" in name or name.endswith("Model")]
            raise unknown("architecture", str(config.architectures[0]), names)
        return found
    tasks = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    found = next(task[type(config)] for task in (*tasks, transformers.MODEL_MAPPING) if type(config) in task)
    return found[0] if isinstance(found, tuple) else found
