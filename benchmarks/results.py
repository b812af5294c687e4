"""Write docs/results.md from results.template.md, the shipped bundle and the benchmarks' records.

python benchmarks/results.py [NAME ...]

It runs only the benchmarks that are named. What each prints replaces its record, in records/NAME.txt.
The template has three kinds of placeholder:

    {{method SCRIPT}}            that script's docstring, without its usage lines
    {{record NAME}}              that record, with its command and where it was made
    | label | {{TABLE / TEST}} |   a row of `lcm evaluate --recorded`, with the columns that the header names
"""

import argparse
import ast
import datetime
import importlib.metadata
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent
RECORDS = HERE / "records"
PAGE = CHECKOUT / "docs" / "results.md"

BENCHMARKS = {
    "ablation": "ablation.py",
    "advice": "advice.py",
    "campaign": "measuring.py --campaign data/runs/campaign.parquet",
    "clusters": "clusters.py $LCM_PUBLIC_DATA/llm-foundry",
    "cold_start": "cold_start.py",
    "collectives": "collectives.py $LCM_PUBLIC_DATA/aiconfigurator",
    "configs": "configs.py $LCM_PUBLIC_DATA/aiconfigurator/configs",
    "coverage": "coverage.py transformers torchvision timm --data $LCM_PUBLIC_DATA",
    "ddp": "ddp.py",
    "fallback": "fallback.py data/measurements/unseen-cpu",
    "fallback_known_cpu": "fallback.py",
    "finetuning": "finetuning.py build/bundle/studies/left-out-gpus",
    "fit": "fit.py data/runs/h100.parquet --fms $LCM_PUBLIC_DATA/fms-acceleration",
    "measured_intervals": "measuring.py --intervals",
    "measuring": "measuring.py",
    "memory": "memory.py traces llama zoo --traces $LCM_PUBLIC_DATA/tracelens",
    "memory_pepr": "memory.py pepr",
    "neusight_plans": "neusight_plans.py $LCM_PUBLIC_DATA/neusight",
    "plan_search": "plan_search.py",
    "qlora": "qlora.py $LCM_PUBLIC_DATA/fms-acceleration --gpus 1",
    "qlora_old_loss": "qlora.py $LCM_PUBLIC_DATA/fms-acceleration --gpus 1 --model mistral-7b --old-loss",
    "qlora_two_gpus": "qlora.py $LCM_PUBLIC_DATA/fms-acceleration --gpus 2",
    "repeatability": "repeatability.py",
    "runs": "runs.py $RECORDING --stored data/runs/h100.parquet",
    "scaling": "scaling.py",
    "search": "search.py",
    "serving": "serving.py $LCM_PUBLIC_DATA/aiconfigurator",
    "serving_speed": "serving_speed.py $LCM_PUBLIC_DATA/aiconfigurator/configs",
    "speed": "speed.py",
    "store_scaling": "store_scaling.py",
    "trace_scaling": "trace_scaling.py",
    "tracing": "tracing.py",
}

COLUMNS = {
    "count": "rows",
    "error": "mean",
    "slowdown": "mean",
    "scikit-learn": "per-op sklearn",
    "NeuSight": "published",
    "scaled eager time": "eager x constant",
    "error if certain": "error if sure",
    "error if uncertain": "error if not",
}
"""The bundle's name for each heading of the template that differs from it."""


def render() -> str:
    bundle = json.loads((CHECKOUT / "lcm/model/shipped/bundle.json").read_bytes())
    figures = {
        f"{title} / {row['test']}": row
        for title, rows in bundle["provenance"]["figures"].items()
        for row in rows
    }
    lines, headings = [], []
    for line in (HERE / "results.template.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("|---"):
            headings = lines[-1].strip("| ").split(" | ")[1:]
        elif found := re.fullmatch(r"\{\{(method|record) (\w+)\}\}", line):
            line = (method if found[1] == "method" else record)(found[2])
        elif found := re.fullmatch(r"(\|.*\|) \{\{(.*)\}\} \|", line):
            line = " ".join([found[1], *(f"{cell(figures[found[2]], each)} |" for each in headings)])
        lines.append(line)
    return "\n".join(lines) + "\n"


def cell(row: dict, heading: str) -> str:
    value = row[COLUMNS.get(heading, heading)]
    if value is None:
        return "-"
    if heading == "count":
        return f"{value:,}"
    return f"{'±' if heading == 'half-width' else ''}{value:.1f}%"


def method(script: str) -> str:
    docstring = ast.get_docstring(ast.parse((HERE / f"{script}.py").read_bytes()))
    return "\n\n".join(part for part in docstring.split("\n\n") if not part.strip().startswith("python "))


def record(name: str) -> str:
    header, output = (RECORDS / f"{name}.txt").read_text(encoding="utf-8").split("\n\n", 1)
    facts = dict(line.split(": ", 1) for line in header.splitlines())
    command = facts.pop("command")
    origin = " ".join(f"{key.capitalize()}: {value}." for key, value in facts.items())
    return f"**{name}**: `{command}`<br>\n<sub>{origin}</sub>\n\n```text\n{output}```"


def rerun(name: str) -> None:
    command = f"benchmarks/{BENCHMARKS[name]}"
    arguments = [os.path.expandvars(word) for word in shlex.split(command)]
    done = subprocess.run([sys.executable, *arguments], cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{name} failed, so its record stays as it was.")
    changed = " with uncommitted changes" if git("status", "--porcelain", "lcm") else ""
    facts = {
        "command": f"python {command}",
        "date": datetime.date.today(),
        "commit": git("log", "-1", "--format=%h", "lcm") + changed,
        "torch": importlib.metadata.version("torch"),
        "processor": processor(),
    }
    header = "".join(f"{key}: {value}\n" for key, value in facts.items())
    output = done.stdout.strip("\n")
    (RECORDS / f"{name}.txt").write_text(f"{header}\n{output}\n", encoding="utf-8")


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True).strip()


def processor() -> str:
    """A virtual machine may give only the brand as its name, so the family is added."""
    info = Path("/proc/cpuinfo")
    found = (
        re.search(r"cpu family\s*: (\d+).*?name\s*: (.*?)\n", info.read_text(), re.S)
        if info.exists()
        else None
    )
    name = f"{found[2]} (family {found[1]})" if found else platform.processor() or platform.machine()
    return f"{name}, {os.cpu_count()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names
    for name in names:
        if name not in BENCHMARKS:
            parser.error(f"there is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
        for variable in re.findall(r"\$(\w+)", BENCHMARKS[name]):
            if not os.environ.get(variable):
                parser.error(f"{name} needs a folder in {variable}. docs/results.md says what it must hold.")
    for name in names:
        print(f"Running {name}.", flush=True)
        rerun(name)
        PAGE.write_text(render(), encoding="utf-8")  # So that a later failure leaves the page up to date.
    if not names:
        PAGE.write_text(render(), encoding="utf-8")


if __name__ == "__main__":
    main()
