"""Work that the tracer cannot see into is in the graph, and never as an op that it knows."""

import warnings

import pytest
import torch
from torch import nn

import lcm
from lcm.graph.kinds import kind_of

X = torch.empty(4, 8, device="meta")


@torch.library.custom_op("lcm_tracing_tests::widen", mutates_args=())
def widen(x: torch.Tensor, times: int) -> torch.Tensor:
    return x.repeat(1, times)


widen.register_fake(lambda x, times: x.new_empty(len(x), x.shape[1] * times))


@torch.library.custom_op("lcm_tracing_tests::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    return x.sum(1)


@torch.library.custom_op("lcm_tracing_tests::only_cuda", mutates_args=(), device_types="cuda")
def only_cuda(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def unknown(graph):
    return [node for node in graph.nodes if kind_of(node.op) == "other"]


@pytest.mark.parametrize(
    ("program", "shape", "guessed"),
    [(lambda x: widen(x, 3), (4, 24), False), (without_fake, (4,), False), (only_cuda, (4, 8), True)],
)
def test_custom_ops(program, shape, guessed):
    graph = lcm.capture(program, X, device="h100")
    (node,) = unknown(graph)
    assert node.name.startswith("lcm_tracing_tests.")
    assert (node.op.outputs[0].shape, graph.guessed) == (shape, guessed)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("multiply", [torch.sparse.mm, torch.matmul])
def test_a_sparse_matrix_takes_the_memory_of_its_elements(layout, multiply):
    with warnings.catch_warnings(action="ignore"):
        adjacency = torch.eye(1000).to_sparse(layout=layout)
    layer = nn.Linear(8, 8)
    graph = lcm.capture(
        lambda a, x: multiply(a, layer(x)).sum(), (adjacency, X.new_empty(1000, 8)), device="h100", train=True
    )
    assert [node.phase for node in unknown(graph) if "mm" in node.name] == ["forward", "backward"]
    assert 32_000 + 12_000 < sum(s.size_bytes for s in graph.storages if s.kind == "input") < 32_000 + 21_000


def test_sparse_tensors_made_by_the_program():
    def program(x, edges):
        weights = torch.ones(edges.shape[1], device=x.device)
        adjacency = torch.sparse_coo_tensor(edges, weights, (4, 4), check_invariants=False).coalesce()
        return adjacency @ x, x.to_sparse().to_dense()

    graph = lcm.capture(program, (X, torch.tensor([[0, 1, 2], [1, 2, 3]])), device="h100")
    assert [spec.shape for _, spec in graph.outputs] == [(4, 8), (4, 8)]
    assert {"sparse.to_sparse", "sparse.to_dense"} < {node.name for node in unknown(graph)}


def test_sparse_gradients():
    table = nn.Embedding(100_000, 8, sparse=True)
    graph = lcm.capture(table, torch.arange(5), device="h100", train=True, loss=torch.sum, optimizer="sgd")
    assert max(s.size_bytes for s in graph.storages if s.kind != "parameter") < 1000
    assert unknown(graph)[-1].phase == "optimizer"


def test_a_raw_triton_kernel():
    triton = pytest.importorskip("triton")

    @triton.jit
    def double(source, result, count):
        pass

    def program(x):
        assert x.is_cuda
        result = torch.empty_like(x)
        with torch.cuda.device(x.device):
            double[(1,)](x, result, x.numel())
        return result

    (node,) = unknown(lcm.capture(program, X, device="h100"))
    assert (node.name, node.op.mutates) == ("triton.double", (1,))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(compiled):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    attend = torch.compile(flex_attention) if compiled else flex_attention

    def program(q):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device=q.device)
        return attend(q, q, q, block_mask=mask).sum()

    q = torch.empty(1, 2, 128, 64, dtype=torch.half, device="meta", requires_grad=True)
    graph = lcm.capture(program, q, device="a100", train=True)
    assert [node.phase for node in graph.nodes if kind_of(node.op) == "attention"] == ["forward", "backward"]
    assert graph.guessed and "flex_attention" in graph.assumptions[0]


def test_a_trial_stops_before_a_large_result():
    made = []

    @torch.library.custom_op("lcm_test::distances", mutates_args=())
    def distances(x: torch.Tensor) -> torch.Tensor:
        made.append(len(x[:, None] - x))
        return x.clone()

    graph = lcm.capture(distances, torch.empty(2**14, device="meta"), device="h100")
    assert (made, graph.guessed) == ([], True)
