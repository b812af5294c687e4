"""The edges that array operations find, beside those of a plain walk through the graph."""

from hypothesis import given
from hypothesis import strategies as st

from lcm.graph import Graph, Input, Node, Op, Storage, TensorSpec
from lcm.model.kernels import ABSENT, whole
from lcm.model.structure import structures_of

SPECS = [TensorSpec.contiguous((2**power,)) for power in (4, 17, 22, 26)]
ARGS = (("self", Input(0)), ("other", Input(1)))


@st.composite
def graphs(draw):
    specs = draw(st.lists(st.sampled_from(SPECS), min_size=1, max_size=3))
    nodes = []
    for _ in range(draw(st.integers(0, 12))):
        a, b = (draw(st.integers(0, len(specs) - 1)) for _ in range(2))
        name = draw(st.sampled_from(["add", "mul", "add_", "view"]))
        inputs = (specs[a], specs[b])
        if name in ("add", "mul"):
            nodes.append(Node(Op(f"aten.{name}", ARGS, inputs, inputs[:1]), (a, b), (len(specs),)))
            specs.append(specs[a])
        else:
            op = Op(
                f"aten.{name}", ARGS, inputs, inputs[:1], aliases=((0, 0),), mutates=(0,) * (name == "add_")
            )
            nodes.append(Node(op, (a, b), (a,)))
    return Graph(nodes, [Storage(spec.span_bytes) for spec in specs])


def half_octaves(size_bytes):
    return min(max((size_bytes**2).bit_length(), 34), 60)


def walked(graph):
    """For each kernel: its node, its op, the four neighbours' ops and the two reuse distances."""
    rows, writer, touched_at, clock = [], {}, {}, 0
    for index, node in enumerate(graph.nodes):
        for part in whole(node.op):
            row = [index, node.op, rows[-1][1] if rows else None, None, None, None, None, None]
            for slot, storage in enumerate(node.inputs[at] for at in (part.first, part.second)):
                if source := writer.get(storage):
                    row[3 + slot], source[5] = source[1], source[5] or node.op
                if storage in touched_at:
                    row[6 + slot] = half_octaves(clock - touched_at[storage])
                touched_at[storage] = clock
            for storage in node.written:
                touched_at[storage], writer[storage] = clock, row
            rows.append(row)
            clock += part.moved_bytes
    cold = half_octaves(clock) if len(rows) > 1 else ABSENT
    return [(*row[:6], *(distance or cold for distance in row[6:])) for row in rows]


@given(st.lists(graphs(), min_size=1, max_size=4))
def test_each_graph_of_a_batch_gets_the_edges_of_a_plain_walk(batch):
    for graph, structure in zip(batch, structures_of(batch, split=True), strict=True):
        ops, sites = [*structure.ops, None], structure.sites[structure.kernel_sites].tolist()
        found = [
            (node, *(ops[op] for op in site[:5]), *site[5:7])
            for node, site in zip(structure.kernel_nodes, sites, strict=True)
        ]
        assert found == walked(graph)
        assert len(structure.sites) == len({row[1:] for row in found})
