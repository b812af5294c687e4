"""Training one member: the loop, its checkpoints, and what it measures of its own embeddings."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from sklearn.covariance import ledoit_wolf

from lcm.errors import LcmError, first_line
from lcm.files import write_atomically
from lcm.model.batch import Batch
from lcm.model.inputs import Inputs, inputs_of
from lcm.model.network import Gnn, Shape
from lcm.model.setting import Tokens
from lcm.training import objective
from lcm.training.propagation import Propagation
from lcm.training.sampling import MinibatchSampler
from lcm.training.soap import Soap

Curve = list[dict[str, float]]
Lookup = Callable[[Tokens], Sequence[int]]

CHECKPOINTS = 20

# Steps without these tokens teach the shared weights to stand in for a device, version or op never seen.
_DROPOUT = (
    (0.08, ("device",)),
    (0.05, ("device", "chip")),
    (0.05, ("device", "chip", "architecture")),
    (0.05, ("op",)),
    # Users ask without it. Much was measured only under an old torch, and must not be put down to that.
    (0.4, ("era",)),
)


@dataclass(frozen=True)
class Hyperparameters:
    """Everything that decides a training run, given its data."""

    steps: int = 1800
    folds: int = 5
    seed: int = 0
    width: int = 128
    depth: int = 2
    graphs_a_step: int = 12
    kernels_a_step: int = 2048
    learning_rate: float = 4e-3
    token_learning_rate: float = 6e-3
    weight_decay: float = 0.05
    feature_noise: float = 0.04
    """The tables lie on grids of sizes. Noise keeps the network smooth between their points."""
    message_passing: bool = True


def shape_of(batch: Batch, token_count: int, recipe: Hyperparameters) -> Shape:
    return Shape(
        features=batch.ops["features"].shape[1],
        summary_features=batch.ops["summary"].shape[1],
        tokens=token_count,
        width=recipe.width,
        depth=recipe.depth,
        message_passing=recipe.message_passing,
    )


def new_network(shape: Shape, seed: int) -> Gnn:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Gnn(shape)


def fit(
    network: Gnn,
    batch: Batch,
    seen: np.ndarray,
    ids_of: Lookup,
    recipe: Hyperparameters,
    seed: int,
    checkpoint: Path | None = None,
    report: Callable[[Curve], None] = lambda curve: None,
) -> Curve:
    """Train one member on the labels in the mask `seen`.

    It goes on from `checkpoint` if that exists, to the same result as a run that was never stopped.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(device).requires_grad_().train()
    optimizers = _optimizers(network, recipe)
    curve = _restore(checkpoint, network, optimizers) if checkpoint and checkpoint.exists() else []
    sample, propagate = (
        MinibatchSampler(batch, seen, recipe.kernels_a_step, recipe.graphs_a_step),
        Propagation(),
    )
    recent: dict[str, list[float]] = {}
    for step in range(int(curve[-1]["step"]) if curve else 0, recipe.steps):
        random = np.random.default_rng([seed, step])
        draw = sample(random)
        inputs = inputs_of(batch, np.concatenate([draw.kernels, batch.sites_of(draw.graphs)]), ids_of, device)
        _perturb(inputs, recipe, random)
        losses = objective.losses_of(batch, draw, inputs, network(inputs, propagate))
        network.zero_grad()
        torch.stack([objective.WEIGHTS[name] * loss for name, loss in losses.items()]).sum().backward()
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True).isfinite():
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * _schedule(step, recipe.steps)
                optimizer.step()
        for name, loss in losses.items():
            recent.setdefault(name, []).append(loss.item())
        if (step + 1) % math.ceil(recipe.steps / CHECKPOINTS) == 0 or step + 1 == recipe.steps:
            curve.append(
                {"step": step + 1} | {f"{name}_loss": float(np.mean(each)) for name, each in recent.items()}
            )
            recent.clear()
            if checkpoint:
                _save(checkpoint, network, optimizers, curve)
            report(curve)
    network.cpu().requires_grad_(False).eval()
    return curve


def whiten(network: Gnn, batch: Batch, seen: np.ndarray, ids_of: Lookup) -> None:
    """Record where the training ops lie in embedding space, each as far as its labels speak of it.

    An op is novel in so far as it reaches into directions that they leave empty.
    """
    draw = MinibatchSampler(batch, seen, 20_000, 300)(np.random.default_rng(0))
    summed = batch.sites_of(draw.graphs)
    inputs = inputs_of(batch, np.concatenate([draw.kernels, summed]), ids_of)
    output = network(inputs)
    time_ms = output.time_ms[0, len(draw.kernels) :].numpy() * batch.sites["repeats"][summed]
    graph = np.repeat(np.arange(len(draw.graphs)), batch.graphs["site_count"][draw.graphs])
    # A sum says about as much as twenty single kernels.
    weights = np.concatenate([np.ones(len(draw.kernels)), 20 * time_ms / np.bincount(graph, time_ms)[graph]])
    by_op = torch.from_numpy(np.bincount(inputs.sites["op"].numpy(), weights))
    parts = (each.split(inputs.expert_sizes) for each in (output.embedding[0], by_op))
    for whitening, rows, weight in zip(network.whitening[0], *parts, strict=True):
        if len(rows) > 1:
            covariance, _ = ledoit_wolf(
                (rows * (weight / weight.mean()).sqrt()[:, None]).numpy(), assume_centered=True
            )
            values, vectors = np.linalg.eigh(covariance)
            whitening.copy_(torch.from_numpy(vectors / np.sqrt(values.clip(1e-6))))


def _perturb(inputs: Inputs, recipe: Hyperparameters, random: np.random.Generator) -> None:
    features, tokens = inputs.ops["features"], inputs.tokens
    noise = (random.random(features.shape, "f4") - 0.5) * (recipe.feature_noise * 12**0.5)
    features += torch.from_numpy(noise).to(features)
    for chance, names in _DROPOUT:
        dropped = np.flatnonzero(random.random(len(tokens)) < chance)
        tokens[dropped[:, None], [Tokens._fields.index(name) for name in names]] = 0


def _optimizers(network: Gnn, recipe: Hyperparameters) -> list[torch.optim.Optimizer]:
    """SOAP for the experts' matrices, and AdamW for the rest."""
    named = dict(network.named_parameters())
    matrices = [
        named.pop(name)
        for name in list(named)
        if name.startswith(("entry", "hidden", "heads")) and name.endswith("weight")
    ]
    rate, decay = recipe.learning_rate, recipe.weight_decay
    groups = [
        {"params": [named.pop("tokens")], "peak_lr": recipe.token_learning_rate, "weight_decay": 4 * decay},
        {"params": list(named.values()), "peak_lr": rate, "weight_decay": decay},
    ]
    return [
        torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True),
        Soap(
            [{"params": matrices[:-1], "peak_lr": rate}, {"params": matrices[-1:], "peak_lr": rate / 3}],
            decay,
        ),
    ]


def _schedule(step: int, steps: int) -> float:
    return min((step + 1) / (0.02 * steps + 1), 1) * (1 - step / steps)


def _save(path: Path, network: Gnn, optimizers: list[torch.optim.Optimizer], curve: Curve) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
    write_atomically(path, safetensors.torch.save(tensors, {"curve": json.dumps(curve)}))


def read_curve(checkpoint: Path) -> Curve:
    try:
        with safetensors.safe_open(checkpoint, "pt") as file:
            return json.loads(file.metadata()["curve"])
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise LcmError(f"The checkpoint {checkpoint} is damaged: {first_line(error)}. Delete it.") from error


def _restore(path: Path, network: Gnn, optimizers: list[torch.optim.Optimizer]) -> Curve:
    curve = read_curve(path)
    weights, states = {}, [optimizer.state_dict() for optimizer in optimizers]
    for key, value in safetensors.torch.load(path.read_bytes()).items():
        owner, *names = key.split("/")
        if owner == "network":
            weights[names[0]] = value
        else:
            states[int(owner)]["state"].setdefault(int(names[0]), {})[names[1]] = value
    network.load_state_dict(weights)
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
    return curve
