"""The search for parallel plans is timed on a decoder the size of Llama 2 7B, which is traced beforehand.

python benchmarks/plan_search.py
"""

import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import lcm
from lcm.planning import search_plans
from lcm.text import table


def main():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False), dtype=torch.bfloat16).train()
    ids = torch.zeros(1, 2048, dtype=torch.int64)
    graph = lcm.capture(model, (ids,), {"labels": ids}, device="h100", train=True, optimizer="adamw")
    print(f"{len(graph):,} ops")
    rows = [("devices", "processor seconds", "plans kept", "fastest")]
    for devices in (8, 64, 1024):
        predictor = lcm.Predictor(device="h100", store=None)
        start = time.process_time()
        found = search_plans(graph, devices=devices, predictor=predictor)
        rows.append(
            (f"{devices:,}", f"{time.process_time() - start:.1f}", str(len(found)), str(found[0].plan))
        )
    print(table(rows))


if __name__ == "__main__":
    main()
