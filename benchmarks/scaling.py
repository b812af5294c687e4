"""How the time and memory of tracing and predicting grow with the number of ops.

python benchmarks/scaling.py
"""

import gc
import time
import tracemalloc

import torch

import lcm
from lcm.text import table

SIZES = (20_000, 200_000)
OPS_A_BLOCK = 4


def deep_network(ops):
    """Residual blocks that take turns with fifty widths."""
    weights = [
        (torch.empty(512, n, device="meta"), torch.empty(n, 512, device="meta")) for n in range(64, 3264, 64)
    ]

    def forward(x):
        for index in range(ops // OPS_A_BLOCK):
            up, down = weights[index % len(weights)]
            x = x + (x @ up).relu() @ down
        return x

    return forward, (torch.empty(1024, 512, device="meta"),)


def cost_of(work):
    """Its result, its processor time, and the peak of Python's heap in a second, slower run."""
    gc.collect()
    start = time.process_time()
    result = work()
    elapsed_s = time.process_time() - start
    tracemalloc.start()
    work()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return result, (elapsed_s, peak_bytes / 2**20)


def stages(predictor, ops):
    program = deep_network(ops)
    graph, tracing = cost_of(lambda: lcm.capture(*program, device=predictor.device))
    assert len(graph) == ops
    _, predicting = cost_of(lambda: predictor.predict(graph).fits)
    return (*tracing, *predicting)


def main():
    torch.set_num_threads(1)
    predictor = lcm.Predictor(device="h100", store=None)
    stages(predictor, 400)
    gc.freeze()
    small, large = (stages(predictor, ops) for ops in SIZES)
    names = ("tracing, s", "tracing, MiB", "predicting, s", "predicting, MiB")
    rows = [
        (name, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}x")
        for name, a, b in zip(names, small, large, strict=True)
    ]
    print(table([("", *(f"{ops:,} ops" for ops in SIZES), "growth"), *rows]))


if __name__ == "__main__":
    main()
