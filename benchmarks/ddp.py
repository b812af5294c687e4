"""Two CPU processes of one thread each run DistributedDataParallel over gloo, and lcm predicts their step.

python benchmarks/ddp.py

lcm measures one process's step, and is given the measured latency and speed of the loopback link. "The same"
says whether the real buckets have the predicted parameters, order and bytes. Times are in ms. A measured time
is the median of 20 steps with its quartiles, and a predicted one has its 90% interval.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

WORLD = 2
_PROBE_BYTES = (1024, 2**24)


def mlp(width=1024, batch=256):
    layers = [module for _ in range(8) for module in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(batch, width)


def transformer(width=256, batch=8):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), torch.randn(batch, 64, width)


def cnn(width=128, batch=8):
    blocks = [
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        for _ in range(6)
    ]
    return nn.Sequential(*blocks), torch.randn(batch, width, 16, 16)


MODELS = {"mlp": mlp, "transformer": transformer, "cnn": cnn}


def loss(output):
    return output.square().mean()


def build(case):
    return MODELS[case["model"]](**case.get("sizes", {}))


def run_cases(cases):
    """What rank 0 saw: the link's latency and speed, and each case's buckets and step time."""
    with tempfile.TemporaryDirectory() as folder:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, __file__, folder, json.dumps(cases)]
        ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(WORLD)]
        try:
            if any(rank.wait(timeout=900) for rank in ranks):
                raise RuntimeError("a rank failed")
        finally:
            for rank in ranks:
                rank.kill()
        return json.loads(Path(folder, "0.json").read_text())


def _rank(folder, cases, rank):
    dist.init_process_group("gloo", init_method=Path(folder, "meet").as_uri(), rank=rank, world_size=WORLD)
    probes = [partial(dist.all_reduce, torch.zeros(size // 4)) for size in _PROBE_BYTES]
    small_ms, large_ms = (median for _, median, _ in _times_ms(probes, 9))
    seen = {
        "latency_us": 1e3 * small_ms,
        "gb_s": _PROBE_BYTES[1] / max(large_ms - small_ms, 1e-3) / 1e6,
        "cases": [_run_case(case) for case in cases],
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


def _run_case(case):
    (model, inputs), (plain, _) = build(case), build(case)
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=case["bucket_mib"])
    steps = [partial(_step, m, torch.optim.SGD(m.parameters(), lr=1e-4), inputs) for m in (plain, parallel)]
    steps[1]()  # DDP sorts its buckets by the order in which the first step's gradients came.
    times = _times_ms(steps, case["steps"]) if "steps" in case else []

    names = {parameter: name for name, parameter in model.named_parameters()}
    buckets = []

    def record(state, bucket):
        buckets.append([bucket.buffer().nbytes, [names[parameter] for parameter in bucket.parameters()]])
        return allreduce_hook(state, bucket)

    parallel.register_comm_hook(None, record)
    steps[1]()
    return {"buckets": buckets, "times_ms": times}


def _step(module, optimizer, inputs):
    loss(module(inputs)).backward()
    optimizer.step()
    optimizer.zero_grad()


def _times_ms(functions, repeats):
    """The quartiles of each. They take turns, so that a drift in the machine's speed touches all alike."""
    times = [[] for _ in functions]
    for _ in range(repeats + 2):
        for function, samples in zip(functions, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            function()
            samples.append(1e3 * (time.perf_counter() - start))
    return [statistics.quantiles(samples[2:]) for samples in times]


def predict(case, **options):
    from lcm.planning import Plan, predict_plan

    model, inputs = build(case)
    plan = Plan(data=WORLD, bucket_mib=case["bucket_mib"])
    return predict_plan(
        model, (inputs,), plan=plan, loss=loss, optimizer="sgd", device="cpu", store=None, **options
    )


def buckets_of(cost):
    return [[bucket.size_bytes, list(bucket.parameters)] for bucket in cost.stages[0].buckets]


def main():
    from lcm.planning import Network
    from lcm.text import table

    torch.set_num_threads(1)
    cases = [{"model": name, "bucket_mib": None, "steps": 20} for name in MODELS]
    seen = run_cases(cases)
    network = Network(within_gb_s=seen["gb_s"], within_latency_us=seen["latency_us"])
    print(
        f"gloo on loopback: {seen['gb_s']:.2f} GB/s, {seen['latency_us']:.0f} us; torch {torch.__version__}\n"
    )
    rows = [("model", "buckets", "the same", "without DDP, measured", "DDP, measured", "DDP, predicted")]
    for case, real in zip(cases, seen["cases"], strict=True):
        cost = predict(case, network=network, fallback="always", budget_s=8)
        same = "yes" if buckets_of(cost) == real["buckets"] else "no"
        times = (f"{median:.0f} ({low:.0f} to {high:.0f})" for low, median, high in real["times_ms"])
        rows.append((case["model"], str(len(real["buckets"])), same, *times, str(cost.time_ms)))
    print(table(rows))


if __name__ == "__main__":
    if len(sys.argv) == 4:
        _rank(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
    else:
        main()
