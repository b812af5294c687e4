"""The loop that trains one member of the ensemble, with its hyperparameters and its checkpoints."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from sklearn.covariance import ledoit_wolf
from torch import Tensor

from lcm.errors import LcmError, first_line
from lcm.files import write_atomically
from lcm.model.batch import Batch
from lcm.model.inputs import Inputs, inputs_of
from lcm.model.network import Gnn, Shape, message
from lcm.model.setting import Tokens
from lcm.training import objective
from lcm.training.minibatches import MinibatchSampler
from lcm.training.soap import Soap

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # It calls torch.jit.script.
    from torch_geometric.nn import MessagePassing

Curve = list[dict[str, float]]
TokenLookup = Callable[[Tokens], Sequence[int]]

CHECKPOINTS = 20

# The chance that each group of tokens is hidden. That teaches the shared weights to answer for a device, a
# version of torch or an op that training never saw.
_DROPOUT = (
    (0.08, ("device",)),
    (0.05, ("device", "chip")),
    (0.05, ("device", "chip", "architecture")),
    (0.05, ("op",)),
    # Users ask about today's torch, so what was measured only under an old one must carry over to it.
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


class Propagation(MessagePassing):
    """Sums one member's messages on a bipartite graph, from the ops to the sites that they neighbour."""

    def __init__(self) -> None:
        super().__init__(aggr="sum")

    def forward(self, senders: Tensor, sites: Tensor, index: Tensor, edges: Tensor) -> Tensor:
        return self.propagate(index, x=(senders[0], sites[0]), edges=edges[0])[None]

    def message(self, x_j: Tensor, x_i: Tensor, edges: Tensor) -> Tensor:
        return message(x_j, x_i, edges)


def shape_of(batch: Batch, token_count: int, hyperparameters: Hyperparameters) -> Shape:
    return Shape(
        features=batch.ops["features"].shape[1],
        summary_features=batch.ops["summary"].shape[1],
        tokens=token_count,
        width=hyperparameters.width,
        depth=hyperparameters.depth,
        message_passing=hyperparameters.message_passing,
    )


def new_network(shape: Shape, seed: int) -> Gnn:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Gnn(shape)


def fit(
    network: Gnn,
    batch: Batch,
    seen: np.ndarray,
    ids_of: TokenLookup,
    hyperparameters: Hyperparameters,
    seed: int,
    checkpoint: Path | None = None,
    report: Callable[[Curve], None] = lambda curve: None,
) -> Curve:
    """Train one member on the labels in the mask `seen`.

    It goes on from `checkpoint` if that exists, to the same result as a run that was never stopped.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(device).requires_grad_().train()
    optimizers = _optimizers(network, hyperparameters)
    curve = _restore(checkpoint, network, optimizers) if checkpoint and checkpoint.exists() else []
    sample = MinibatchSampler(batch, seen, hyperparameters.kernels_a_step, hyperparameters.graphs_a_step)
    propagate = Propagation()
    recent: dict[str, list[float]] = {}
    for step in range(int(curve[-1]["step"]) if curve else 0, hyperparameters.steps):
        random = np.random.default_rng([seed, step])
        minibatch = sample(random)
        sites = np.concatenate([minibatch.kernels, batch.sites_of(minibatch.graphs)])
        inputs = inputs_of(batch, sites, ids_of, device)
        _perturb(inputs, hyperparameters.feature_noise, random)
        losses = objective.losses_of(batch, minibatch, inputs, network(inputs, propagate))
        network.zero_grad()
        torch.stack([objective.WEIGHTS[name] * loss for name, loss in losses.items()]).sum().backward()
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True).isfinite():
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * _schedule(step, hyperparameters.steps)
                optimizer.step()
        for name, loss in losses.items():
            recent.setdefault(name, []).append(loss.item())
        if (step + 1) % math.ceil(
            hyperparameters.steps / CHECKPOINTS
        ) == 0 or step + 1 == hyperparameters.steps:
            means = {f"{name}_loss": float(np.mean(each)) for name, each in recent.items()}
            curve.append({"step": step + 1} | means)
            recent.clear()
            if checkpoint:
                _save(checkpoint, network, optimizers, curve)
            report(curve)
    network.cpu().requires_grad_(False).eval()
    return curve


def whiten(network: Gnn, batch: Batch, seen: np.ndarray, ids_of: TokenLookup) -> None:
    """Fit the matrices that whiten the embeddings of the training ops, each weighted by its labels.

    A new op's novelty is the length of its whitened embedding, which is large where training had no ops.
    """
    kernels, graphs = MinibatchSampler(batch, seen, 20_000, 300)(np.random.default_rng(0))
    summed = batch.sites_of(graphs)
    inputs = inputs_of(batch, np.concatenate([kernels, summed]), ids_of)
    output = network(inputs)
    time_ms = output.time_ms[0, len(kernels) :].numpy() * batch.sites["repeats"][summed]
    graph = np.repeat(np.arange(len(graphs)), batch.graphs["site_count"][graphs])
    # The time of a whole graph counts as much as those of twenty single kernels.
    weights = np.concatenate([np.ones(len(kernels)), 20 * time_ms / np.bincount(graph, time_ms)[graph]])
    by_op = torch.from_numpy(np.bincount(inputs.sites["op"].numpy(), weights))
    parts = (each.split(inputs.expert_sizes) for each in (output.embedding[0], by_op))
    for whitening, rows, weight in zip(network.whitening[0], *parts, strict=True):
        if len(rows) > 1:
            weighted = rows * (weight / weight.mean()).sqrt()[:, None]
            covariance, _ = ledoit_wolf(weighted.numpy(), assume_centered=True)
            values, vectors = np.linalg.eigh(covariance)
            whitening.copy_(torch.from_numpy(vectors / np.sqrt(values.clip(1e-6))))


def _perturb(inputs: Inputs, noise_std: float, random: np.random.Generator) -> None:
    features, tokens = inputs.ops["features"], inputs.tokens
    noise = (random.random(features.shape, "f4") - 0.5) * (noise_std * 12**0.5)
    features += torch.from_numpy(noise).to(features)
    for chance, names in _DROPOUT:
        dropped = np.flatnonzero(random.random(len(tokens)) < chance)
        tokens[dropped[:, None], [Tokens._fields.index(name) for name in names]] = 0


def _optimizers(network: Gnn, hyperparameters: Hyperparameters) -> list[torch.optim.Optimizer]:
    """SOAP for the experts' matrices, and AdamW for the rest."""
    named = dict(network.named_parameters())
    layers = [name for name in named if name.startswith(("entry", "hidden", "heads"))]
    matrices = [named.pop(name) for name in layers if name.endswith("weight")]
    rate, decay = hyperparameters.learning_rate, hyperparameters.weight_decay
    groups = [
        {
            "params": [named.pop("tokens")],
            "peak_lr": hyperparameters.token_learning_rate,
            "weight_decay": 4 * decay,
        },
        {"params": list(named.values()), "peak_lr": rate, "weight_decay": decay},
    ]
    soap_groups = [{"params": matrices[:-1], "peak_lr": rate}, {"params": matrices[-1:], "peak_lr": rate / 3}]
    return [torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True), Soap(soap_groups, decay)]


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
