"""Each command is timed in a new process, and the heavy libraries that it imports are listed.

python benchmarks/cold_start.py [--runs 2]

The fastest run counts. The plain imports of torch and timm are there for comparison.
"""

import argparse
import compileall
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lcm
from lcm.text import table

HEAVY = ("torch", "torch._dynamo", "timm", "torch_geometric", "sklearn", "pyarrow", "mlflow", "matplotlib")
REPORT = f"import sys; print(*(name for name in {HEAVY} if name in sys.modules), sep=', ', file=sys.stderr)"
NET = "import torch\ndef build(): return torch.nn.Conv2d(3, 64, 7), (torch.ones(32, 3, 224, 224),)\n"
CASES = (
    "pass",
    "import lcm",
    "lcm --help",
    "lcm devices",
    "import torch",
    "lcm predict graph.json -d h100",
    "lcm predict net.py:build -d h100",
    "import timm",
    "lcm predict timm:resnet50 -d h100",
)


def run(case, folder):
    command, *arguments = case.split()
    code = f"import lcm.cli; assert not lcm.cli.run({arguments})" if command == "lcm" else case
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\n{REPORT}"], cwd=folder, capture_output=True, text=True, check=True
    )
    return time.perf_counter() - start, done.stderr.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2, help="The fastest counts.")
    runs = parser.parse_args().runs
    compileall.compile_dir(Path(lcm.__file__).parent, quiet=1)  # As an installed package is.
    rows = [("process", "imports", "seconds")]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "net.py").write_text(NET)
        run("import lcm, net; lcm.capture(*net.build(), device='h100').save('graph.json')", folder)
        for case in CASES:
            elapsed_s, imports = min(run(case, folder) for _ in range(runs))
            rows.append((case, imports, f"{elapsed_s:.2f}"))
    print(table(rows, left=2))


if __name__ == "__main__":
    main()
