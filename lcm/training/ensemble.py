"""Training from scratch: from examples to a calibrated bundle, and its scores on what it left out."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lcm.errors import LcmError
from lcm.files import read_json, write_atomically
from lcm.model.bundle import Bundle
from lcm.model.network import Gnn
from lcm.training.calibrating import calibrated
from lcm.training.covering import coverage_of
from lcm.training.examples import Examples
from lcm.training.fitting import Hyperparameters
from lcm.training.holdout import Holdout, make_holdout
from lcm.training.sampling import add_weights
from lcm.training.scoring import Consultation, Scores, consult_on, score
from lcm.training.transfer import Transfer
from lcm.training.workers import MemberTask, Report, train_members

MAIN = "member"
NO_MESSAGES = "no-message-passing"
LEFT_OUT_GPUS = "left-out-gpus"


@dataclass(frozen=True)
class Trained:
    bundle: Bundle
    scores: Scores
    left_out: np.ndarray


@dataclass(frozen=True)
class TrainingPlan:
    """What a run trains: the bundle itself, and the studies that tell how good it is."""

    examples: Examples
    usable: np.ndarray
    """The labels that may be trained on. The others are only scored."""
    recipe: Hyperparameters
    left_out_gpus: Sequence[str] = ()
    """One more network is trained without these. It calibrates the intervals for GPUs without data."""
    ablation: bool = False

    @cached_property
    def data_hash(self) -> str:
        batch = self.examples.batch
        digest = hashlib.sha256(self.usable.tobytes() + json.dumps(batch.groups).encode())
        for table in (batch.ops, batch.sites, batch.graphs):
            for name in sorted(table.keys() - {"weight"}):
                digest.update(np.ascontiguousarray(table[name]).data)
        return digest.hexdigest()[:16]

    @cached_property
    def strangers(self) -> np.ndarray:
        """The labels of the left-out GPUs. There are none unless others remain to train on."""
        away = np.array([label.device.short_name in self.left_out_gpus for label in self.examples.labels])
        return away & self.usable & (self.usable & ~away).any()

    @property
    def network_count(self) -> int:
        return self.recipe.folds * (1 + self.ablation) + bool(self.strangers.any())


def claim(folder: Path, plan: TrainingPlan) -> None:
    """Make `folder` this plan's, unless it holds the start of another."""
    identity = {
        "data": plan.data_hash,
        "recipe": asdict(plan.recipe),
        "left_out_gpus": list(plan.left_out_gpus),
    }
    path = folder / "run.json"
    if not (path.exists() and any(folder.glob("*.checkpoint.*"))):
        write_atomically(path, json.dumps(identity))
    elif read_json(path, "record of a run", 2**20) != identity:
        raise LcmError(
            f"{folder} holds an unfinished run on other data or options. Delete it, or choose another --out."
        )


def train(plan: TrainingPlan, folder: Path, workers: int, report: Report) -> dict[str, Trained]:
    """The bundle and each of the plan's studies, by name."""
    examples, usable = plan.examples, plan.usable
    add_weights(examples)
    holdout = make_holdout(examples, plan.recipe.folds, plan.recipe.seed, usable=usable)
    jobs = _jobs(plan, holdout)
    members = iter(
        train_members(examples.batch, [job for own in jobs.values() for job in own], folder, workers, report)
    )
    bundles: dict[str, Bundle] = {}
    asked: dict[str, list[Consultation]] = {}
    for name, own in jobs.items():
        chosen = usable & ~plan.strangers if name == LEFT_OUT_GPUS else usable
        network, coverage = Gnn.join([next(members) for _ in own]), coverage_of(examples, chosen)
        bundle = Bundle(network, own[0].tokens, coverage, devices=examples.devices_of(chosen))
        if name == LEFT_OUT_GPUS:
            # It is the first member but for those GPUs. Of their models it is asked only the unseen families.
            bundles[name] = replace(
                bundle, calibration=bundles[MAIN].fold_calibrations[0], family_folds=holdout.families
            )
            unseen = plan.strangers & (holdout.left_out[0] | examples.batch.graphs["alone"])
            asked[name] = consult_on(bundles[name], examples, unseen[None])
        else:
            bundle = replace(bundle, family_folds=holdout.families, op_folds=holdout.ops)
            asked[name] = consult_on(bundle, examples, holdout.left_out, ~usable)
            bundles[name] = calibrated(bundle, examples, usable, holdout.left_out, asked[name])

    trained = {}
    if asked.get(LEFT_OUT_GPUS):
        away = (bundles[LEFT_OUT_GPUS], examples, asked.pop(LEFT_OUT_GPUS))
        transfer = Transfer.measure(*away)
        bundles = {name: transfer.applied_to(bundle) for name, bundle in bundles.items()}
        trained[LEFT_OUT_GPUS] = Trained(bundles[LEFT_OUT_GPUS], transfer.scores(*away), holdout.left_out)
    for name, bundle in bundles.items():
        if asked.get(name):
            trained[name] = Trained(bundle, score(bundle, examples, asked[name]), holdout.left_out)
    return trained


def _jobs(plan: TrainingPlan, holdout: Holdout) -> dict[str, list[MemberTask]]:
    def members(name: str, recipe: Hyperparameters, chosen: np.ndarray, folds: int) -> list[MemberTask]:
        tokens, masks = plan.examples.tokens_of(chosen), chosen & ~holdout.left_out[:folds]
        if not (masks.any(1).all() and holdout.left_out.any()):
            raise LcmError("There are too few labels to train on some and test on others. Measure more.")
        seed = recipe.seed * recipe.folds
        return [
            MemberTask(f"{name}-{fold}", recipe, seed + fold, seen, tokens) for fold, seen in enumerate(masks)
        ]

    recipe = plan.recipe
    jobs = {MAIN: members(MAIN, recipe, plan.usable, recipe.folds)}
    if plan.strangers.any():
        jobs[LEFT_OUT_GPUS] = members(LEFT_OUT_GPUS, recipe, plan.usable & ~plan.strangers, 1)
    if plan.ablation:
        jobs[NO_MESSAGES] = members(
            NO_MESSAGES, replace(recipe, message_passing=False), plan.usable, recipe.folds
        )
    return jobs
