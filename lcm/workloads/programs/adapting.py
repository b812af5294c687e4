"""What can be done to any model: its dtype and layout, LoRA adapters, and checkpointing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lcm.errors import LcmError
from lcm.tracing.options import loss_of, read_dtype
from lcm.workloads.programs.program import Build, Program


class LoraLinear(nn.Module):
    """A frozen linear layer and its low-rank update, computed as peft does, with float32 adapters."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int, rank: int, device: torch.device) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(inputs, rank, bias=False, device=device, dtype=torch.float32)
        self.up = nn.Linear(rank, outputs, bias=False, device=device, dtype=torch.float32)

    @property
    def weight(self) -> Any:
        return self.base.weight

    @property
    def bias(self) -> Any:
        return self.base.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.base(x)
        # The factor is alpha over the rank; its value does not change the work.
        return (result + self.up(self.down(x.to(torch.float32))) * 2.0).to(result.dtype)


def adapted(program: Program, build: Build) -> Program:
    """Apply the options in `build`. The program's model is changed in place."""
    model = program.model
    if not isinstance(model, nn.Module):
        build.refuse(
            "dtype", "channels_last", "lora_rank", "checkpointing", because="the program is no module"
        )
        return program
    dtype = read_dtype(build.dtype) if build.dtype else None
    if dtype:
        model.to(dtype)
    if build.channels_last:
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = _converted(tensor.data, None, True)
    if build.lora_rank:
        _add_lora(model, build.lora_rank)
    if build.checkpointing:
        _enable_checkpointing(model)
    args = tuple(_converted(value, dtype, build.channels_last) for value in program.args)
    kwargs = {name: _converted(value, dtype, build.channels_last) for name, value in program.kwargs.items()}
    return program._replace(args=args, kwargs=kwargs)


def any_loss(output: Any) -> Any:
    """The output's own loss, or else the mean of its first tensor, which is the cheapest there is."""
    if isinstance(output, torch.Tensor):
        return output if output.dim() == 0 else output.float().mean()
    if (own := loss_of(output, None)) is not None:
        return own
    parts = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    )
    losses = (any_loss(part) for part in parts)
    return next((loss for loss in losses if loss is not None and loss.requires_grad), None)


def _converted(value: Any, dtype: torch.dtype | None, channels_last: bool) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    return value.to(dtype or value.dtype, memory_format=formats.get(value.dim(), torch.preserve_format))


def _add_lora(model: nn.Module, rank: int) -> None:
    """Add adapters to every linear layer but the output head, like peft's "all-linear"."""
    finders = (getattr(model, name, None) for name in ("get_output_embeddings", "get_classifier"))
    heads = [find() for find in finders if find]
    model.requires_grad_(False)
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            transposed = type(layer).__name__ == "Conv1D"  # GPT-2's linear layer
            if (type(layer) is nn.Linear or transposed) and not any(layer is head for head in heads):
                weight: Any = layer.weight
                outputs, inputs = weight.shape[::-1] if transposed else weight.shape
                adapter = LoraLinear(layer, inputs, outputs, rank, weight.device)
                setattr(parent, name, adapter.train(layer.training))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise LcmError("Leave out --lora-rank: the model has no linear layers to adapt.")


def _enable_checkpointing(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
    elif hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing(True)
    else:
        raise LcmError(
            f"Leave out --checkpointing: {type(model).__name__} has no switch for it. "
            "lcm follows torch.utils.checkpoint wherever a model calls it."
        )
