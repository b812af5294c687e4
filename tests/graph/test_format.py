import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcm import Graph, LcmError
from lcm.graph import Input, Node, Op, Storage, Symbol, TensorSpec
from lcm.graph.format import dumps
from lcm.graph.graph import from_document, graph_of

RELEASED = Path(__file__).parents[1] / "formats" / "graph-v1.json"

shapes = st.lists(st.integers(0, 5), max_size=4)
specs = st.builds(TensorSpec.contiguous, shapes, st.sampled_from(["float32", "bfloat16", "int64", "bool"]))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.builds(Symbol, st.just("dtype"), st.text()),
    max_leaves=5,
)


@st.composite
def graphs(draw):
    tensors = [draw(specs)]
    storages, nodes = [Storage(tensors[0].span_bytes, "input", name=draw(st.text(max_size=4)))], []
    for index in range(draw(st.integers(0, 6))):
        source, spec = draw(st.integers(0, index)), draw(specs)
        op = Op("custom.op", (("self", Input(0)), ("option", draw(values))), (tensors[source],), (spec,))
        nodes.append(Node(op, (source,), (index + 1,), module=draw(st.text(max_size=4))))
        tensors.append(spec)
        storages.append(Storage(spec.span_bytes, allocated_at=index))
    return Graph(tuple(nodes), tuple(storages))


def relu(shape=(2, 3), **args):
    spec = TensorSpec.contiguous(shape)
    return Op("aten.relu", (("self", Input(0)), *args.items()), (spec,), (spec,))


@given(graphs())
def test_a_graph_comes_back_the_same(graph):
    loaded = from_document(json.loads(dumps(graph)), "memory")
    assert loaded == graph
    assert loaded.hash == graph.hash


@given(graphs())
def test_names_do_not_change_the_hash(graph):
    renamed = replace(graph, name="other", nodes=tuple(node._replace(module="x") for node in graph.nodes))
    assert renamed.hash == graph.hash


@given(graphs())
def test_each_data_edge_runs_from_the_writer_of_what_is_read(graph):
    expected = [(node.inputs[0] - 1, index, node.inputs[0]) for index, node in enumerate(graph.nodes)]
    assert list(graph.data_edges()) == [edge for edge in expected if edge[0] >= 0]


def test_signatures_tell_apart_what_python_calls_equal():
    assert len({relu(alpha=1), relu(alpha=1.0), relu(alpha=True), relu((3, 2), alpha=1)}) == 4


def test_a_broadcast_tensor_touches_its_distinct_bytes_only():
    assert TensorSpec((100, 8), (0, 1), "float32").touched_bytes == 32
    assert TensorSpec((100, 8), (16, 1), "float32").touched_bytes == 3200
    assert TensorSpec((0, 8), (8, 1), "float32").touched_bytes == 0


def test_the_released_format_opens_with_the_keys_that_stores_hold():
    graph = Graph.load(RELEASED)
    assert [node.name for node in graph.nodes] == ["aten.t", "aten.addmm", "aten.relu"]
    assert (graph.hash, graph.nodes[1].op.signature) == (
        "b70ecb82c12c3e35bb332478",
        "26f656266ca95e52b149a9e5",
    )


@pytest.mark.parametrize(
    "encode", [lambda text: text.encode("utf-8-sig"), lambda text: text.encode("utf-16")]
)
def test_an_editor_may_have_saved_it_again(tmp_path, encode):
    path = tmp_path / "mon modèle.JSON"
    path.write_bytes(encode(json.dumps(json.loads(RELEASED.read_text()), indent=2).replace("\n", "\r\n")))
    assert Graph.load(path) == Graph.load(RELEASED)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(version=2), "Upgrade lcm"),
        (lambda document: document.update(format="other"), "not an lcm graph"),
        (lambda document: document.pop("storages"), "'storages' is missing"),
        (lambda document: document["nodes"][0].__setitem__(1, [7]), "storage 7 is out of range"),
        (lambda document: document["storages"][0].__setitem__(0, -4), "size -4"),
        (lambda document: document["ops"][0]["op"][2][0].__setitem__(2, "float7"), "no dtype"),
        (
            lambda document: document["ops"][0]["op"][1].append(["x", json.loads("[" * 40 + "]" * 40)]),
            "nested",
        ),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    document = json.loads(dumps(graph_of(relu())))
    damage(document)
    (tmp_path / "g.json").write_text(json.dumps(document))
    with pytest.raises(LcmError, match=message):
        Graph.load(tmp_path / "g.json")


def test_cut_deep_and_huge_files_are_refused(tmp_path, monkeypatch):
    graph_of(relu()).save(tmp_path / "g.json.gz")
    monkeypatch.setattr("lcm.graph.format.MAX_BYTES", 2**20)
    contents = {
        "cut off": (tmp_path / "g.json.gz").read_bytes()[:-12],
        "nested too deeply": b"[" * 200_000,
        "over the limit": gzip.compress(b" " * 2**21),
    }
    for message, content in contents.items():
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(LcmError, match=message):
            Graph.load(tmp_path / "bad")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    graph_of(relu()).save(tmp_path / "g.json")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(LcmError, match="No space left"):
        Graph().save(tmp_path / "g.json")
    assert [path.name for path in tmp_path.iterdir()] == ["g.json"]
    assert len(Graph.load(tmp_path / "g.json")) == 1
