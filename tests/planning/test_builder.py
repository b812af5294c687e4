import pytest
import torch
from torch.nn import functional as F

import lcm
from lcm import Graph, LcmError
from lcm.planning import GraphBuilder, collective_time, fuse, kernel, outputs_of, simulate


def megatron_mlp():
    builder, group = GraphBuilder("mlp"), range(4)
    x = builder.input((4096, 1024), "bf16")
    up = builder.input((1024, 4096), torch.bfloat16, shards=(1, 4))
    down = builder.input((4096, 1024), "bfloat16", shards=(4, 1))
    hidden = builder.op(F.gelu, builder.op("aten.mm", x, up, on=group), approximate="tanh")
    builder.collective("all_reduce", builder.op("aten.mm", hidden, down), group)
    return builder.build()


def test_a_sharded_op_costs_what_its_local_piece_costs(h100):
    builder = GraphBuilder()
    left, right = builder.input((4095, 1024), shards=(4, 1)), builder.input((1024, 4096), shards=(1, 2))
    assert builder.op("aten.mm", left, right, on=range(8)).shape == (1024, 2048)
    local = Graph.from_op(
        "aten.mm", torch.empty(1024, 1024, device="meta"), torch.empty(1024, 2048, device="meta")
    )
    assert h100.predict(builder.build()).device_time_ms == h100.predict(local).device_time_ms


def test_a_graph_with_collectives_is_predicted_and_keeps_its_placement_in_a_file(h100, tmp_path):
    megatron_mlp().save(tmp_path / "mlp.json")
    graph = Graph.load(tmp_path / "mlp.json")
    assert graph == megatron_mlp() and {node.devices for node in graph.nodes} == {(0, 1, 2, 3)}
    all_reduce = collective_time("all_reduce", 2 * 4096 * 1024, devices=4, device="h100")
    cost, timeline = h100.predict(graph), simulate(graph, h100)
    assert cost.ops[-1].time_ms.value == pytest.approx(all_reduce.value)
    assert any("simulate" in reason for reason in cost.reasons)
    assert not any("simulate" in reason for reason in timeline.reasons)
    assert timeline.exposed_communication_ms.value == pytest.approx(all_reduce.value)
    assert len(timeline.streams) == 8


def test_operands_are_wired_to_the_right_storages():
    builder = GraphBuilder()
    a, b = builder.input((2, 3), name="a"), builder.input((2, 3), name="b")
    joined = builder.op("aten.cat", [b, a, b], 1)
    values, indices = builder.op(lambda x, y: (y.t() @ x).max(0), a, y=joined)
    graph = builder.build()
    assert [graph.storages[number].name for number in graph.nodes[0].inputs] == ["b", "a", "b"]
    assert next(node for node in graph.nodes if node.name == "aten.mm").inputs == (2, 0)
    assert (values.shape, indices.dtype, len(graph.outputs)) == ((3,), "int64", 2)


def test_fusion_keeps_the_results_and_stops_at_a_devices_border():
    builder = GraphBuilder()
    product = builder.op("aten.mul", builder.input((1, 2, 3, 1)), builder.input((1, 1, 3, 4)), on=1)
    builder.op("aten.relu", builder.op(torch.sum, product, 2), on=2)
    fused = fuse(builder.build())
    assert [(node.name, node.devices) for node in fused.nodes] == [("lcm.fused", (1,)), ("lcm.fused", (2,))]
    (result,) = outputs_of(
        fused, (torch.arange(1.0, 7).view(1, 2, 3, 1), torch.arange(1.0, 13).view(1, 1, 3, 4))
    )
    assert result.flatten().tolist() == [38, 44, 50, 56, 83, 98, 113, 128]


def test_gathering_and_scattering_change_the_piece():
    builder = GraphBuilder()
    whole = builder.collective("all_gather", builder.input((8, 6)), range(4), dim=1)
    assert whole.shape == (8, 24) and builder.collective("reduce_scatter", whole, range(4)).shape == (2, 24)
    assert [node.op.arg("bytes") for node in builder.build().nodes] == [4 * 8 * 24] * 2


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda b, x: b.collective("allreduce", x, (0, 1)), "Did you mean all_reduce"),
        (lambda b, x: b.collective("send", x, (0, 1, 2)), "source, destination"),
        (lambda b, x: b.collective("all_reduce", x, (0, 0)), "named once"),
        (lambda b, x: b.collective("all_gather", x, (0, 1), dim=2), "no dimension 2"),
        (lambda b, x: b.input((4, 4), shards=(2,)), "one count for each"),
        (lambda b, x: b.input((4, -1)), "whole numbers"),
        (lambda b, x: b.kernel(flops=1, after=x), "an input is not"),
        (lambda b, x: GraphBuilder().op("aten.relu", x), "this builder"),
        (lambda b, x: b.op("aten.mm", x, x), "cannot be multiplied"),
    ],
)
def test_misuse_is_refused_and_adds_no_node(misuse, words):
    builder = GraphBuilder()
    with pytest.raises(LcmError, match=words):
        misuse(builder, builder.input((2, 3)))
    assert not builder.build().nodes


@pytest.mark.parametrize(
    ("equation", "shapes", "flops"),
    [
        ("bij,bjk->bik", [(1, 2, 3), (1, 3, 4)], 48),
        ("ij,jk", [(2, 3), (3, 4)], 48),
        ("...ij, ...jk -> ...ik", [(5, 1, 2, 3), (7, 3, 4)], 35 * 48),
        ("i,j->ij", [(2,), (3,)], 6),
        ("ij->i", [(2, 3)], 6),
        ("ij->ji", [(2, 3)], 0),
        ("ij,jk->ik", [(0, 3), (3, 4)], 0),
    ],
)
def test_an_einsum_is_counted(equation, shapes, flops):
    tensors = [torch.empty(shape, dtype=torch.float64) for shape in shapes]
    result = torch.einsum(equation, *tensors)
    (node,) = kernel(equation, *tensors).nodes
    assert (node.op.outputs[0].shape, node.op.arg("flops")) == (result.shape, flops)
    assert node.op.arg("bytes") == sum(tensor.nbytes for tensor in (*tensors, result))


def test_a_kernel_is_costed_by_the_roofline_and_says_so():
    def time_ms(**declared):
        return lcm.predict(kernel(**declared), device="h100", store=None).ops[0].time_ms

    spec = lcm.Predictor(device="h100", store=None).device
    compute, memory = time_ms(flops=1e13, dtype="bf16"), time_ms(moved_bytes=1e10)
    assert 1 <= compute.value / (10 / spec.bf16_tflops * 1e3) < 3
    assert 1 <= memory.value / (10 / spec.memory_bandwidth_gb_s * 1e3) < 3
    assert compute.source == memory.source == "analytic"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "einsum with its operands"),
        (("ij;jk", (2, 3)), "no einsum"),
        (("ij,jk->ik", (2, 3)), "takes 2 operands"),
        (("ij,jk->ik", (2, 3), (4, 5)), "j is both 3 and 4"),
        (("ij->i", (2, 3, 4)), "does not fit"),
        (("ij->k", (2, 3)), "of its own"),
    ],
)
def test_a_wrong_kernel_is_refused(arguments, words):
    with pytest.raises(LcmError, match=words):
        kernel(*arguments)
