"""The correction to the formula for collectives is fitted to aiconfigurator's NCCL tables, and tested.

python benchmarks/collectives.py PATH/TO/aiconfigurator [--write]

The tables hold four collectives on 2, 4 and 8 GPUs, from 256 B to 512 MiB. The figures are mean errors. The
formula alone uses the datasheet's bandwidth. Each of five folds leaves out every fifth size. A GPU that is
left out gets the mean correction of the other GPUs with NVLink. The last two columns are the same for vLLM's
own all-reduce in a CUDA graph.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from lcm.analytic import collectives
from lcm.devices import resolve_device
from lcm.files import write_atomically
from lcm.graph.op import ITEM_BYTES
from lcm.text import table

KNOTS = np.arange(8, 30.5, 1.5)
MEMBERS = (2, 4, 8)
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
FOLDS = 5
SMOOTHING = 0.2
"""The weight of a curve's second differences against its errors."""
_DTYPES = {"half": "float16"}


def read_series(folder):
    """{device: {(kind, members): (log2 of the bytes, log of the time over the formula's)}}"""
    rows = defaultdict(lambda: defaultdict(list))
    for path in sorted(Path(folder).rglob("nccl_perf.parquet")):
        for row in pq.read_table(path).to_pylist():
            device, members = resolve_device(row["device"]), row["num_gpus"]
            kind = row["op_name"].replace("alltoall", "all_to_all")
            size = row["message_size"] * ITEM_BYTES[_DTYPES.get(row["nccl_dtype"], row["nccl_dtype"])]
            formula = collectives.formula_ms(kind, size, members, device.link_gb_s, collectives.LATENCY_US)
            rows[device][kind, members].append((np.log2(size), np.log(row["latency"] / formula)))
    return _as_arrays(rows)


def read_engine_series(folder):
    """The same for the engines' all-reduce, up to the largest size in NCCL's tables."""
    rows, kind = defaultdict(lambda: defaultdict(list)), collectives.ENGINE_ALL_REDUCE
    for path in sorted(Path(folder).rglob("vllm/*/custom_allreduce_perf.parquet")):
        for row in pq.read_table(path).to_pylist():
            device, members, size = resolve_device(row["device"]), row["num_gpus"], 2 * row["message_size"]
            if row["backend"] == "vllm_graph" and np.log2(size) <= KNOTS[-1]:
                formula = collectives.formula_ms(
                    kind, size, members, device.link_gb_s, collectives.LATENCY_US
                )
                rows[device][kind, members].append((np.log2(size), np.log(row["latency"] / formula)))
    return _as_arrays(rows)


def _as_arrays(rows):
    return {
        device: {key: np.array(points).T for key, points in series.items()} for device, series in rows.items()
    }


def fit_curve(sizes, residuals):
    """A smooth piecewise-linear curve. It is fitted by absolute error, since the tables have outliers."""
    basis = np.stack([np.interp(sizes, KNOTS, unit) for unit in np.eye(len(KNOTS))], axis=1)
    bends = SMOOTHING * np.diff(np.eye(len(KNOTS)), 2, axis=0)
    weights = np.ones(len(sizes))
    for _ in range(10):
        normal = basis.T @ (basis * weights[:, None]) + bends.T @ bends
        curve = np.linalg.solve(normal, basis.T @ (weights * residuals))
        weights = 0.05 / np.maximum(np.abs(basis @ curve - residuals), 0.05)
    return curve


def left_out_errors(series):
    """(sizes, log errors) of one device. Each fold leaves out every fifth size, in both dtypes."""
    found = []
    for sizes, residuals in series.values():
        for fold in range(FOLDS):
            out = np.round(sizes) % FOLDS == fold
            curve = fit_curve(sizes[~out], residuals[~out])
            found.append((sizes[out], np.interp(sizes[out], KNOTS, curve) - residuals[out]))
    return np.concatenate(found, axis=1)


def unseen_device_errors(series, curves):
    found = [
        (sizes, np.interp(sizes, KNOTS, curves[key]) - residuals)
        for key, (sizes, residuals) in series.items()
    ]
    return np.concatenate(found, axis=1)


def mean_curves(members):
    return {key: np.mean([curves[key] for curves in members], axis=0) for key in members[0]}


def entry(curves, errors):
    sizes, misses = errors
    spread = [np.quantile(np.abs(misses[np.abs(sizes - knot) <= 3]), 0.9) for knot in KNOTS]
    kinds = dict.fromkeys(kind for kind in (*KINDS, collectives.ENGINE_ALL_REDUCE) if (kind, 2) in curves)
    residuals = {kind: [curves[kind, n].round(2).tolist() for n in MEMBERS] for kind in kinds}
    return {"residuals": residuals, "spread": np.round(spread, 3).tolist()}


def percent(log_errors):
    return 100 * float(np.mean(np.abs(np.expm1(log_errors))))


def fit_entries(data):
    """Each device's entry, and its errors: of the formula, on left-out sizes, and when it is unseen."""
    curves = {device: {key: fit_curve(*xy) for key, xy in series.items()} for device, series in data.items()}
    nvlink = [device for device in data if device.link_gb_s >= collectives.NVLINK_FROM_GB_S]
    entries, errors, unseen = {}, {}, {}
    for device, series in data.items():
        left_out = left_out_errors(series)
        entries[device.name] = entry(curves[device], left_out)
        if device in nvlink:
            others = mean_curves([curves[other] for other in nvlink if other != device])
            unseen[device] = unseen_device_errors(series, others)
        else:
            entries["pcie"] = entries[device.name]
        formula = -np.concatenate([residuals for _, residuals in series.values()])
        errors[device.name] = (
            percent(formula),
            percent(left_out[1]),
            percent(unseen[device][1]) if device in unseen else None,
        )
    entries["nvlink"] = entry(mean_curves([curves[d] for d in nvlink]), np.hstack(list(unseen.values())))
    return entries, errors


def fit(folder):
    """The document to ship, and each device's errors for NCCL and then for the engines' all-reduce."""
    (entries, errors), (engine_entries, engine_errors) = (
        fit_entries(read(folder)) for read in (read_series, read_engine_series)
    )
    for name, each in entries.items():
        each["residuals"] |= engine_entries[name]["residuals"]
    errors = {name: (*figures, *engine_errors[name][1:]) for name, figures in errors.items()}
    document = {
        "version": collectives.VERSION,
        "credit": "Fitted to the NCCL and vLLM tables of ai-dynamo/aiconfigurator (Apache-2.0).",
        "log2_bytes": KNOTS.tolist(),
        "members": MEMBERS,
        "curves": entries,
    }
    return document, errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a checkout of aiconfigurator")
    parser.add_argument("--write", action="store_true", help="replace the coefficients that ship with lcm")
    options = parser.parse_args()
    if not any(Path(options.folder).rglob("nccl_perf.parquet")):
        parser.error(f"there is no nccl_perf.parquet under {options.folder}")
    document, errors = fit(options.folder)
    rows = [(name, *("" if x is None else f"{x:.1f}%" for x in figures)) for name, figures in errors.items()]
    mean = ("mean", "", f"{np.mean([figures[1] for figures in errors.values()]):.1f}%", "", "", "")
    header = ("GPU", "formula alone", "sizes left out", "GPU left out", "vLLM: sizes", "vLLM: GPU")
    print(table([header, *rows, mean]))
    if options.write:
        write_atomically(collectives.RESIDUALS, json.dumps(document, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
