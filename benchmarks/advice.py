"""`lcm advise` is timed on Llama 2 7B, once torch and transformers are imported. The target is 15 s.

python benchmarks/advice.py

Each step has a process of its own, so that it finds nothing cached.
"""

import contextlib
import gc
import io
import json
import multiprocessing
import time

import torch._dynamo  # noqa: F401 (An optimizer imports it.)
from transformers import LlamaForCausalLM  # noqa: F401

import lcm.planning  # noqa: F401
from lcm.cli import run
from lcm.text import table

TRAINING = "--train --optimizer adamw --seq 2048"
STEPS = [
    f"-d a100 {TRAINING} --batch 8",
    f"-d a100 {TRAINING} --batch 8 --dtype bf16",
    f"-d rtx4090 {TRAINING} --batch 8 --dtype bf16",
    f"-d t4 {TRAINING} --batch 4",
    f"-d h100 {TRAINING} --dtype bf16",
    f"-d h100 {TRAINING} --dtype bf16 --lora-rank 16 --quantization nf4 --checkpointing --microbatches 8",
    "-d l4 --batch 16 --seq 2048",
    "-d a100 --context 2048 --dtype bf16",
]


def row(step):
    gc.set_threshold(200_000)  # As the command does.
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = run(["advise", "hf:llama", *step.split(), "--store", "none", "--json"])
    seconds = time.process_time() - start
    assert code == 0
    advice = json.loads(output.getvalue())
    fits = "yes" if advice["current"]["fits"] else "no"
    return step.replace(TRAINING, "TRAIN"), fits, str(len(advice["options"])), f"{seconds:.1f}"


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [("step", "fits as it is", "options", "processor seconds"), *pool.map(row, STEPS, chunksize=1)]
    print(f"TRAIN is {TRAINING}\n{table(rows)}")


if __name__ == "__main__":
    main()
