"""The gain from fine-tuning on a GPU that a network never saw, by the number of labels.

python benchmarks/finetuning.py BUNDLE/studies/left-out-gpus [DATA]
"""

import sys
import time
from dataclasses import replace

import numpy as np

from lcm.cost.text import table
from lcm.datasets.cache import load_labels
from lcm.model.bundle import load_bundle
from lcm.model.network import Network
from lcm.training.ensemble import MAIN
from lcm.training.evaluation.figures import percent_error
from lcm.training.examples import make_examples
from lcm.training.finetuning import RECIPE, finetune
from lcm.training.holdout import make_holdout
from lcm.training.scoring import consult_on, score

TABLES = {"infer-amp-nchw-pt291-cu130-5090": "RTX 5090, timm", "gemm-b200_sxm-vllm-0.24.0": "B200, matmuls"}


def rows(base, data, name):
    """The test is the first fold. Neither the network nor the fine-tuning sees its families and sizes."""
    labels = load_labels(data, wanted=lambda _, each: each == name, ops_per_table=lambda _: 5000)
    examples = make_examples(labels)
    test = make_holdout(examples, base.folds, 0, base.family_folds).left_out[0]
    place = np.random.default_rng(0).permutation(len(test))
    for count in (0, 20, 100, 500):
        start, bundle = time.perf_counter(), base
        if count:
            own = examples.only(~test & (place < np.sort(place[~test])[count]))
            (bundle,) = finetune(base, own, RECIPE, lambda *_: None)[MAIN].bundle.tuned
        seconds = time.perf_counter() - start
        scores = score(bundle, examples, consult_on(bundle, examples, np.zeros((0, len(test))), test)).labels
        measured = examples.batch.graphs["time_ms"][scores["label"]]
        covered = np.mean((scores["low_ms"] <= measured) & (measured <= scores["high_ms"]))
        width = np.median(np.sinh(scores["spread"]))
        figures = (percent_error(scores["error"]).mean(), covered * 100, width * 100)
        yield [TABLES[name], str(count), *(f"{each:.1f}%" for each in figures), f"{seconds:.0f} s"]


if __name__ == "__main__":
    study, data = load_bundle(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None
    # The study is one network, and fine-tuning needs a member for each fold.
    base = replace(study, network=Network.join([study.network] * RECIPE.folds))
    header = ["left out", "labels", "error", "covered", "half-width", "took"]
    print(table([header, *(row for name in TABLES for row in rows(base, data, name))]))
