"""Building a recipe's model on the meta device and tracing its step."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lcm.datasets.public.graphs import Outcome, graph_path
from lcm.datasets.public.rebatch import PRIME_BATCH, can_rebatch, rebatch
from lcm.datasets.public.recipe import Benchmark
from lcm.errors import LcmError, first_line, require
from lcm.graph import Graph
from lcm.tracing import capture
from lcm.workloads.families import timm_family
from lcm.workloads.weightless import weightless


def trace_recipe(root: Path, recipe: Benchmark, batches: Sequence[int]) -> None:
    """Write the graphs that `root` lacks, and the outcome. Failing to trace a model is an outcome too."""
    require(recipe.library, "models")
    folder = recipe.folder(root)
    model = cache(partial(build, recipe))
    known = Outcome.load(folder) or Outcome()
    try:
        with warnings.catch_warnings(action="ignore"):
            parameters = known.parameters or sum(weight.numel() for weight in model().parameters())
            graphs = dict(_missing_graphs(folder, model, recipe, batches))
    except Exception as error:
        Outcome(failure=f"it cannot be traced: {first_line(error)}").save(folder)
        return
    for batch, graph in graphs.items():
        graph.save(graph_path(folder, batch))
    Outcome(parameters).save(folder)


def _missing_graphs(
    folder: Path, model: Callable[[], nn.Module], recipe: Benchmark, batches: Sequence[int]
) -> Iterator[tuple[int, Graph]]:
    template, path = None, graph_path(folder, PRIME_BATCH)
    if recipe.any_batch and path.exists():
        template = Graph.load(path)
    elif recipe.any_batch:
        template = trace(model(), recipe, PRIME_BATCH)
        yield PRIME_BATCH, template
    for batch in batches:
        if graph_path(folder, batch).exists():
            continue
        if template is not None and can_rebatch(template, batch):
            yield batch, rebatch(template, batch)
        else:
            yield batch, trace(model(), recipe, batch)


def build(recipe: Benchmark) -> nn.Module:
    with weightless():
        model = _BUILDERS[recipe.library](recipe)
    model = model.to(getattr(torch, recipe.dtype)) if recipe.dtype != "float32" else model
    if recipe.channels_last:
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.train(recipe.train)


def trace(model: nn.Module, recipe: Benchmark, batch: int) -> Graph:
    if recipe.library == "transformers":
        example = torch.ones(batch, recipe.size, dtype=torch.long)
    else:
        layout = torch.channels_last if recipe.channels_last else torch.contiguous_format
        shape = (batch, 3, recipe.size, recipe.size)
        example = torch.empty(shape, dtype=getattr(torch, recipe.dtype), device="meta", memory_format=layout)
    graph = capture(
        model,
        (example,),
        device=recipe.device,
        train=recipe.train,
        loss=_cross_entropy if recipe.train else None,
        optimizer=_timm_sgd(model) if recipe.optimizer == "sgd" else recipe.optimizer,
        autocast=recipe.autocast and getattr(torch, recipe.autocast),
    )
    return replace(graph, name=f"{recipe.library}:{recipe.model}", batch_size=batch)


def _timm_sgd(model: nn.Module) -> torch.optim.SGD:
    """timm's training tables are from torch 1.12, which updated one tensor at a time."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, nesterov=True, foreach=False)
    for weight in model.parameters():  # With its state in place, the first step is already the steady one.
        optimizer.state[weight]["momentum_buffer"] = weight.new_empty_strided(weight.shape, weight.stride())
    return optimizer


def _cross_entropy(output: Any) -> torch.Tensor:
    logits = output if isinstance(output, torch.Tensor) else output[0]
    logits = logits.flatten(0, -2)
    return nn.functional.cross_entropy(logits, logits.new_empty(len(logits), dtype=torch.long))


def _timm(recipe: Benchmark) -> nn.Module:
    timm = require("timm", "models")
    if timm_family(recipe.model) is None:  # create_model would take "hf-hub:NAME" too, and download it.
        raise LcmError(f"timm {timm.__version__} has no such model")
    # benchmark.py turns dropout off. PePR changes only the classes.
    options = {"drop_rate": 0.0} if recipe.classes is None else {"num_classes": recipe.classes}
    with _fused_attention(timm.layers, recipe.fused_attention):
        model = timm.create_model(recipe.model, **options)
    if recipe.reparameterised:
        model = require("timm.utils").reparameterize_model(model, inplace=True)
    # The tables are from torch 2.9 and before, whose autocast left rms_norm alone. 2.13 casts it to fp32.
    for name, module in list(model.named_modules()):
        if recipe.fast_norm and hasattr(module, "_fast_norm"):
            module._fast_norm = True
        elif isinstance(module, nn.RMSNorm | timm.layers.RmsNorm):
            model.set_submodule(name, _Uncast(module))
    return model


class _Uncast(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", enabled=False):
            return self.inner(values)


def _torchvision(recipe: Benchmark) -> nn.Module:
    return require("torchvision.models", "models").get_model(recipe.model)


def _transformers(recipe: Benchmark) -> nn.Module:
    """The classes that NeuSight times."""
    transformers = require("transformers", "models")
    config = transformers.AutoConfig.for_model(**json.loads(recipe.config))
    if config.model_type == "bert":
        task = "PreTraining" if recipe.train else "SequenceClassification"
    else:
        task = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation="eager")


_BUILDERS: dict[str, Callable[[Benchmark], nn.Module]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "transformers": _transformers,
}


@contextmanager
def _fused_attention(layers: Any, enabled: bool) -> Iterator[None]:
    before = layers.use_fused_attn(), layers.use_fused_attn(experimental=True)
    layers.set_fused_attn(enabled)
    try:
        yield
    finally:
        layers.set_fused_attn(*before)
