"""Every op that torch's own OpInfo lists, forward and backward, has a work rule or says that it has none."""

import itertools
import json
import math
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import lcm
from lcm.analytic.work import work_of
from lcm.graph.format import op_from_document
from lcm.graph.graph import graph_of
from lcm.graph.op import to_json

# Their work depends on the data, or on a library that lcm cannot see into.
OPAQUE = """embedding_renorm_ _embedding_bag_per_sample_weights_backward linalg_eig segment_reduce
    _segment_reduce_backward multilabel_margin_loss_forward multilabel_margin_loss_backward _to_dense"""


def with_gradients(function):
    @torch.enable_grad()
    def step(first, args, kwargs):
        results = tree_leaves(function(first, *args, **kwargs))
        if ends := [each for each in results if torch.is_tensor(each) and each.requires_grad]:
            torch.autograd.backward(ends, [torch.ones_like(each) for each in ends])

    return step


def save_ops(path):
    from torch.testing._internal.common_methods_invocations import op_db

    found, failed = {}, set()
    for info in op_db:
        dtypes = [
            each
            for each in (torch.float32, torch.complex64, torch.int64)
            if info.supports_dtype(each, "cuda")
        ]
        if not dtypes or "sparse" in info.name or "jiterator" in info.name:
            continue
        differentiable = info.supports_autograd and dtypes[0] != torch.int64
        with warnings.catch_warnings(action="ignore"):
            for sample in itertools.islice(info.sample_inputs("cpu", dtypes[0], differentiable), 0, 5, 2):
                try:
                    graph = lcm.capture(
                        with_gradients(info.op), (sample.input, sample.args, sample.kwargs), device="h100"
                    )
                except lcm.LcmError:
                    failed.add(info.name)
                else:
                    found |= dict.fromkeys(graph.nodes.ops)
    assert len(failed) <= 3, failed
    Path(path).write_text(to_json(list(found)))


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    """They are traced in another process, since importing OpInfo freezes torch's flags for good."""
    path = tmp_path_factory.mktemp("opinfo") / "ops.json"
    subprocess.run([sys.executable, __file__, path], check=True)
    return list(map(op_from_document, json.loads(path.read_text())))


def test_few_ops_have_no_rule(ops):
    names = {
        op.name.removeprefix("aten.") for op in ops if op.name.startswith("aten.") and work_of(op).is_opaque
    }
    assert len({op.name for op in ops}) > 450
    assert names <= set(OPAQUE.split())


def test_no_op_is_sure_of_itself_without_data(ops):
    costs = lcm.Predictor(device="h100", store=None).predict_many(map(graph_of, ops))
    for op, cost in zip(ops, costs, strict=True):
        work, time_ms = work_of(op), cost.time_ms
        assert 0 <= time_ms.low <= time_ms.value < 1e3 and cost.peak_memory_bytes.high < 2**30, op
        assert (time_ms.high == math.inf) == (work.is_opaque and cost.device_time_ms.value > 0), op
        if work.variant.startswith("other") and cost.device_time_ms.value:
            assert cost.uncertain and cost.device_time_ms.source == "analytic", op


if __name__ == "__main__":
    save_ops(sys.argv[1])
