"""Time lcm beside PyTorch's RuntimeEstimator and MemTracker, in one warm process.

    python benchmarks/speed.py [--rounds 3]

Each timing is of a batch size that the tool has not seen. A figure is the median of the rounds, but
where the peers take over 3 s they are timed once, and after 10 s they are stopped.
"""

import argparse
import contextlib
import copy
import gc
import io
import itertools
import math
import signal
import statistics
import time
from functools import partial
from unittest import mock

import timm
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.distributed._tools import MemTracker, RuntimeEstimator

import lcm
from lcm.cost.text import table
from lcm.workloads.weightless import weightless

ONCE_OVER_S = 3
PATIENCE_S = 10


def images(batch, device):
    return torch.empty(batch, 3, 224, 224, device=device)


def tokens(batch, device):
    return torch.zeros(batch, 512, dtype=torch.long, device=device)


MODELS = {
    "ResNet-50": (lambda: timm.create_model("resnet50"), images),
    "ViT-B": (lambda: timm.create_model("vit_base_patch16_224"), images),
    "BERT": (lambda: transformers.BertForMaskedLM(transformers.BertConfig()), tokens),
    "Llama 7B": (lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False)), tokens),
}


def loss_of(output):
    return getattr(output, "logits", output).sum()


class Peers:
    """The two tools as their documentation uses them: on fake tensors, one pass each."""

    def __init__(self, model, inputs, train):
        self.mode, self.inputs, self.train = FakeTensorMode(allow_non_fake_inputs=True), inputs, train
        with self.mode:
            fakes = {id(tensor): self.fake(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self.model = copy.deepcopy(model, fakes)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=True)

    @staticmethod
    def fake(tensor):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype)
        return torch.nn.Parameter(empty) if isinstance(tensor, torch.nn.Parameter) else empty

    def __call__(self, batch):
        # RuntimeEstimator refuses to run without an accelerator, although with gpu_type it uses none.
        no_check = mock.patch("torch.accelerator.is_available", return_value=True)
        with self.mode, contextlib.redirect_stdout(io.StringIO()):
            x = self.inputs(batch, "cpu")
            with no_check, RuntimeEstimator("NVIDIA H100")("operator-level-cost-model") as estimator:
                self.step(x)
            tracker = MemTracker()
            tracker.track_external(self.model, self.optimizer, x)
            with tracker:
                self.step(x)
        assert estimator.total_runtime > 0
        assert tracker.get_tracker_snapshot("peak")

    def step(self, x):
        with torch.set_grad_enabled(self.train):
            output = self.model(x)
        if self.train:
            loss_of(output).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class OutOfPatience(BaseException):
    pass


def give_up(*_):
    raise OutOfPatience


def seconds(work):
    """Infinite if it is stopped."""
    gc.collect()
    signal.alarm(PATIENCE_S)
    start = time.perf_counter()
    try:
        work()
    except OutOfPatience:
        return math.inf
    finally:
        signal.alarm(0)
    return time.perf_counter() - start


def compare(predictor, model, inputs, train, rounds):
    """The op count, and the seconds of the peers, of lcm from the module, and of lcm from a graph."""
    model.train(train)
    step = {"train": True, "loss": loss_of, "optimizer": "adamw"} if train else {}
    peers = Peers(model, inputs, train)
    batches = itertools.count(32 if train else 2)
    peers_s, module_s, graph_s = [], [], []
    for _ in range(1 + rounds):
        batch = next(batches)
        graph = lcm.capture(model, (inputs(next(batches), "meta"),), device="h100", **step)
        module_s.append(seconds(partial(predictor.predict, model, (inputs(batch, "meta"),), **step)))
        graph_s.append(seconds(partial(predictor.predict, graph)))
        if not peers_s or peers_s[0] < ONCE_OVER_S:
            peers_s.append(seconds(partial(peers, batch)))
    # The first round warms the process.
    return len(graph), *(statistics.median(times[1:] or times) for times in (peers_s, module_s, graph_s))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--bundle")
    options = parser.parse_args()
    predictor = lcm.Predictor(device="h100", store=None, bundle=options.bundle)
    signal.signal(signal.SIGALRM, give_up)
    rows = [
        ("model", "step", "ops", "peers, ms", "from a module, ms", "faster", "from a graph, ms", "faster")
    ]
    for name in options.models:
        build, inputs = MODELS[name]
        with weightless():
            model = build()
        for train in (False, True):
            gc.freeze()  # Or each collection would walk all that was imported.
            ops, peers_s, *own_s = compare(predictor, model, inputs, train, options.rounds)
            over, peers_s = ">" * (peers_s > PATIENCE_S), min(peers_s, PATIENCE_S)
            own = [cell for s in own_s for cell in (f"{s * 1e3:,.1f}", f"{over}{peers_s / s:.0f}x")]
            step = "training" if train else "inference"
            rows.append((name, step, f"{ops:,}", f"{over}{peers_s * 1e3:,.0f}", *own))
    print(table(rows, left=2))


if __name__ == "__main__":
    main()
