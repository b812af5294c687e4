import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from lcm import LcmError
from lcm.graph import Graph, Input, Node, Op, Storage, TensorSpec

SPEC = TensorSpec.contiguous((4,))


def scaled(factor):
    return Op("aten.mul", (("self", Input(0)), ("other", factor)), (SPEC,), (SPEC,))


def chain():
    op = scaled(2)
    nodes = [Node(op, (0,), (1,), python_calls=3), Node(op, (1,), (2,), phase="backward", sync=True)]
    return Graph(
        nodes, [Storage(16, "input"), Storage(16, "activation", 0, 1), Storage(8, "gradient", 1, host=True)]
    )


@pytest.mark.parametrize(
    "carried", [lambda graph: graph, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))]
)
def test_the_columns_say_what_the_rows_say(carried):
    graph = carried(chain())
    nodes, storages = graph.nodes, graph.storages
    assert graph == chain() and isinstance(nodes, tuple) and nodes.ops == [scaled(2)]
    columns = (nodes.op, nodes.phase, nodes.sync, nodes.python_calls, nodes.operands)
    assert [each.tolist() for each in columns] == [[0, 0], [0, 2], [0, 1], [3, -1], [0, 1, 1, 2]]
    columns = (storages.size_bytes, storages.allocated_at, storages.freed_after, storages.host)
    assert [each.tolist() for each in columns] == [[16, 16, 8], [-1, 0, 1], [-1, 1, -1], [False, False, True]]


def test_new_rows_get_new_columns_and_the_others_are_kept():
    graph = chain()
    shorter = replace(graph, nodes=graph.nodes[:1])
    assert shorter.nodes.operands.tolist() == [0, 1] and shorter.storages is graph.storages
    assert Graph().nodes.op.size == Graph().storages.size_bytes.size == 0


def test_sizes_that_would_overflow_a_column_are_refused():
    with pytest.raises(LcmError, match="no device can address"):
        Graph((), [Storage(2**62)] * 3)


def test_ops_are_equal_when_their_signatures_are():
    ops = [scaled(factor) for factor in (1, 1.0, True, 2, float("nan"), float("nan"), 1)]
    assert len(set(ops)) == len({op.signature for op in ops}) == 5


def test_an_op_from_another_process_finds_its_equal():
    code = "import pickle, sys; from lcm.graph import Op; hash(op := Op('aten.mm'))"
    code += "; sys.stdout.buffer.write(pickle.dumps(op))"
    sent = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert pickle.loads(sent) in {Op("aten.mm")}
