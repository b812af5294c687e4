"""`lcm.read_trace` reads made-up profiler traces of two sizes.

python benchmarks/trace_scaling.py
"""

import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import lcm
from lcm.text import table

OPS_A_STEP = 100


def write_trace(path: Path, ops: int) -> None:
    """Each op is a wrapper, the op itself, an allocation, a launch and a kernel."""
    events = []

    def add(category: str, name: str, start: int, duration: int, thread: int = 1, **args: object) -> None:
        events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "tid": thread,
                "ts": start,
                "dur": duration,
                "args": args,
            }
        )

    for index in range(ops):
        start = 20 * index
        if index % OPS_A_STEP == 0:
            add("user_annotation", f"ProfilerStep#{index // OPS_A_STEP}", start, 20 * OPS_A_STEP - 1)
        add("cpu_op", "aten::linear", start, 15)
        add("cpu_op", "aten::addmm", start + 1, 12, **{"Input Dims": [[64], [index, 64], [64, 64], [], []]})
        add("cuda_runtime", "cudaLaunchKernel", start + 5, 3, correlation=index + 1)
        add("kernel", "gemm", start + 10, 9, 7, correlation=index + 1)
        memory = {"Bytes": 512, "Total Allocated": 512 * index, "Device Type": 1}
        events.append({"ph": "i", "name": "[memory]", "tid": 1, "ts": start + 2, "args": memory})
    path.write_text(json.dumps({"traceEvents": events}))


def measure(path: Path) -> tuple[float, int]:
    seconds = []
    for _ in range(2):
        start = time.process_time()
        lcm.read_trace(path, limit_bytes=path.stat().st_size)
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    lcm.read_trace(path, limit_bytes=path.stat().st_size)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak_bytes


def main() -> None:
    rows, results = [("ops", "file", "CPU time", "memory")], []
    with tempfile.TemporaryDirectory() as folder:
        for ops in (5_000, 50_000):
            write_trace(path := Path(folder, "trace.json"), ops)
            seconds, peak_bytes = measure(path)
            results.append((seconds, peak_bytes))
            rows.append(
                (
                    f"{ops:,}",
                    f"{path.stat().st_size / 2**20:.0f} MiB",
                    f"{seconds:.2f} s",
                    f"{peak_bytes / 2**20:.0f} MiB",
                )
            )
    print(
        table(
            [*rows, ("ratio", "", *(f"{large / small:.1f}" for small, large in zip(*results, strict=True)))]
        )
    )


if __name__ == "__main__":
    main()
