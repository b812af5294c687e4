"""From a program's name and its flags to a call such as `lcm.predict` takes."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, TypeVar

from lcm.cost import Cost
from lcm.errors import LcmError, unknown
from lcm.graph import Graph, Step
from lcm.profiling.settings import torch_settings
from lcm.workloads.programs import load_program
from lcm.workloads.programs.attention import attention_kernel
from lcm.workloads.programs.program import Build, flag_for

Named = TypeVar("Named", Cost, Graph)

_BUILD_OPTIONS = [field.name for field in fields(Build) if field.name != "stored_formats"]
_STEP_OPTIONS = ("optimizer", "autocast", "compile", "quantization")
_OPTIONS = (*_BUILD_OPTIONS, *_STEP_OPTIONS, "compile_mode", "microbatches", "tf32", "cudnn_benchmark")


def call_named(function: Callable[..., Named], spec: str, **options: Any) -> Named:
    """Build the program, call `function(model, args, kwargs, **step_options)`, and name the result.

    `options` are the command line's flags, as in ``lora_rank=16``.
    """
    for name in options.keys() - _OPTIONS:
        raise unknown("option", name, _OPTIONS)
    train = bool(options.get("train"))
    if options.get("optimizer") and not train:
        raise LcmError("--optimizer is part of a training step. Add --train, or leave it out.")
    step = {name: options.get(name) for name in _STEP_OPTIONS}
    mode = options.get("compile_mode")
    step["compile"] = (step["compile"] or False) if mode is None else mode
    if (count := options.get("microbatches")) not in (None, 1):
        step["microbatches"] = count
    build = {name: options[name] for name in _BUILD_OPTIONS if name in options}
    settings = Step(matmul_tf32=bool(options.get("tf32")), cudnn_benchmark=bool(options.get("cudnn_benchmark")))
    with torch_settings(settings):
        loaded = load_program(spec, stored_formats=step["quantization"] is None, **build)
        if isinstance(loaded, Graph):
            if given := [flag_for(name) for name, value in options.items() if value]:
                raise LcmError(
                    f"The graph {spec} has its shapes and step options. Leave out {', '.join(given)}."
                )
            return function(loaded, (), None)
        if loaded.quantization:
            step["quantization"] = loaded.quantization
        with attention_kernel(options.get("attention")):
            loss = loaded.loss if train else None
            result = function(loaded.model, loaded.args, loaded.kwargs, train=train, loss=loss, **step)
    return _named(result, loaded.name, loaded.remarks)


def _named(result: Named, name: str, remarks: tuple[str, ...]) -> Named:
    field: str = "reasons" if hasattr(result, "reasons") else "assumptions"
    remarked: dict[str, Any] = {field: (*remarks, *getattr(result, field))}
    return replace(result, name=name, **remarked)
