"""`lcm advise` is timed on Llama 2 7B, once torch and transformers are imported. The target is 15 s.

python benchmarks/advice.py
"""

import contextlib
import gc
import io
import json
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


def main():
    gc.set_threshold(200_000)  # As the command does.
    rows = [("step", "fits as it is", "options", "processor seconds")]
    for step in STEPS:
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            code = run(["advise", "hf:llama", *step.split(), "--store", "none", "--json"])
        seconds = time.process_time() - start
        assert code == 0
        advice = json.loads(output.getvalue())
        fits = "yes" if advice["current"]["fits"] else "no"
        rows.append((step.replace(TRAINING, "TRAIN"), fits, str(len(advice["options"])), f"{seconds:.1f}"))
    print(f"TRAIN is {TRAINING}\n{table(rows)}")


if __name__ == "__main__":
    main()
