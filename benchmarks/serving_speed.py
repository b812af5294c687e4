"""The time of one serving answer and of a search, for a dense model and two mixtures of experts.

python benchmarks/serving_speed.py PATH/TO/aiconfigurator/configs

The first answer reads the config, and builds and traces the model. Each later one is a call of
`predict_serving` with a load that was not asked before. The search is over five GPUs, with 1 to 8 of each and
with fp8 where that is possible, and it starts from the traced model.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

from lcm import planning
from lcm.text import table
from lcm.units import duration

MODELS = {"meta-llama--Meta-Llama-3.1-8B": 1, "openai--gpt-oss-120b": 2, "deepseek-ai--DeepSeek-R1": 8}
PRICES = {"l40s": 1.0, "a100-80gb": 1.5, "h100": 2.5, "h200": 3.5, "b200": 5.0}
CALLS = 50


def timed_ms(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return 1e3 * (time.perf_counter() - start), result


def answer_ms(model, gpus, rng):
    load = {
        "concurrency": rng.randint(1, 128),
        "prompt_tokens": rng.randint(100, 8000),
        "output_tokens": rng.randint(100, 1000),
    }
    return timed_ms(planning.predict_serving, model, device="h200", gpus=gpus, **load)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, rng = parser.parse_args().folder, random.Random(0)
    answer_ms("mistral", 1, rng)  # It pays for the imports.
    rows = [("", "first answer", "later, median", "9 in 10", "search", "loads tried")]
    for name, gpus in MODELS.items():
        first_ms, *later_ms = (answer_ms(folder / name, gpus, rng) for _ in range(CALLS + 1))
        targets = {"prompt_tokens": 1024, "output_tokens": 256, "ttft_ms": 1000, "tpot_ms": 50}
        search_ms, found = timed_ms(
            planning.search_serving, folder / name, devices=PRICES, prices=PRICES, **targets
        )
        times_ms = first_ms, statistics.median(later_ms), statistics.quantiles(later_ms, n=10)[-1], search_ms
        rows.append((name.partition("--")[2], *map(duration, times_ms), str(len(found.tried))))
    print(table(rows))


if __name__ == "__main__":
    main()
