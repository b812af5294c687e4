"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradients.

On small regression networks it needs several times fewer steps than Adam, and it keeps to fp32.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.98
_STEPS_A_BASIS = 40


class Soap(torch.optim.Optimizer):
    """Each parameter is a batch of matrices in its last two dimensions."""

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(_direction(weight.grad, self.state[weight]), alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    if not state:
        state["step"] = torch.zeros(())
        state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
        for side, size in (("left", gradient.shape[-2]), ("right", gradient.shape[-1])):
            state[side] = torch.eye(size).to(gradient).expand(*gradient.shape[:-2], -1, -1).clone()
            state[f"{side}_gram"] = torch.zeros_like(state[side])
    step = int(state["step"].add_(1))
    if step % 2:  # The bases move slowly, so every other gradient is enough for them.
        state["left_gram"].lerp_(gradient @ gradient.mT, 1 - _MEMORY)
        state["right_gram"].lerp_(gradient.mT @ gradient, 1 - _MEMORY)
    if step % _STEPS_A_BASIS == 0 or step in (3, 10, 20):
        mean = state["left"] @ state["mean"] @ state["right"].mT
        old = state["left"], state["right"]
        left, right = state["left"], state["right"] = _basis(state["left_gram"]), _basis(state["right_gram"])
        state["mean"] = left.mT @ mean @ right
        state["square"] = (left.mT @ old[0]).square() @ state["square"] @ (old[1].mT @ right).square()
    rotated = state["left"].mT @ gradient @ state["right"]
    mean, square = (
        state["mean"].lerp_(rotated, 1 - _MOMENTUM),
        state["square"].lerp_(rotated.square(), 1 - _MEMORY),
    )
    scale = (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
    return state["left"] @ (mean / (square.sqrt() + 1e-8)).mul_(scale) @ state["right"].mT


def _basis(gram: Tensor) -> Tensor:
    gram = gram.double() / gram.amax((-2, -1), keepdim=True).clamp_min(1e-30)
    return torch.linalg.eigh(gram).eigenvectors.float().contiguous()
