"""Programs that look at values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lcm

X = torch.empty(6, 8, device="meta")
MASK = torch.tensor([True, False, True, True, False, False])


def trace(program, *args, **options):
    return lcm.capture(program, args, device="h100", **options)


def shape(graph):
    return graph.outputs[0][1].shape


@pytest.mark.parametrize(
    ("program", "rows"),
    [
        (lambda x, mask: x[mask], 3),
        (lambda x, mask: x[~mask[:, None].expand(6, 8)], 24),
        (lambda x, mask: x.masked_select(mask[:, None]), 24),
        (lambda x, mask: x[mask.nonzero()[:, 0]], 3),
        (lambda x, mask: x[torch.where(mask)], 3),
        (lambda x, mask: x[: mask.sum().item()], 3),
        (lambda x, mask: x[: mask.cumsum(0).max() + 1], 4),
        (lambda x, mask: x if mask.all() else x[:2], 2),
        (lambda x, mask: x[: sum(mask.tolist())], 3),
        (lambda x, mask: x[: int(mask.cpu().numpy().sum())], 3),
        (lambda x, mask: x[mask.long().unique()], 2),
        (lambda x, mask: x.repeat_interleave(mask.long() * 3, 0), 9),
        (lambda x, mask: x[: len(torch.bincount(mask.cumsum(0)))], 4),
        (lambda x, mask: x if torch.equal(mask, mask.flip(0)) else x[:1], 1),
        (lambda x, mask: x[torch.arange(6, device=x.device) % 3 == 0], 2),
        (lambda x, mask: x[torch.zeros_like(x[:, 0]).masked_fill_(mask, 2.0) > 1], 3),
    ],
)
def test_real_values_are_followed(program, rows):
    graph = trace(program, X, MASK)
    assert shape(graph)[0] == rows == len(program(torch.ones(6, 8), MASK))
    assert (graph.guessed, graph.assumptions) == (False, ())
    assert any(node.sync for node in graph.nodes)


def test_torchs_own_control_flow():
    def program(x, mask):
        return torch.cond(mask.any(), lambda x: x.sin(), lambda x: x.cos(), (x,)).tensor_split(mask.sum())

    graph = trace(program, X, MASK)
    assert "aten.sin" in [node.name for node in graph.nodes]
    assert (len(graph.outputs), graph.guessed) == (3, False)


def test_a_write_through_a_view_is_followed_and_leaves_the_input_alone():
    def program(x, mask):
        before = mask.sum()
        mask[3:].fill_(True)
        return x[: before + mask.sum() - 6]

    assert shape(trace(program, X, MASK)) == (2, 8)
    assert MASK.sum() == 3


def test_a_masked_assignment_of_a_scalar_needs_no_sync():
    def program(x):
        x[x > 0] = 0.0

    graph = trace(program, X)
    assert [(node.name, node.sync) for node in graph.nodes if node.written] == [
        ("aten.gt", False),
        ("aten.masked_fill_", False),
    ]


@pytest.mark.parametrize(
    ("program", "rows", "assumption"),
    [
        (lambda x: x[x[:, 0] > 0], 6, "holds everywhere"),
        (lambda x: x if x.sum() > 0 else x[:1], 6, "holds everywhere"),
        (lambda x: x[:1] if x.isnan().any() else x, 6, "finite"),
        (lambda x: x[: int(x.sum().item() * 2)], 2, "is 1"),
        (lambda x: x[: int(x.sum())], 1, "is 1"),
        (lambda x: x[x.argmax(1) == 0], 1, "spread evenly"),
        (lambda x: x[:1] if torch.rand([]) < 0.1 else x, 6, "random"),
    ],
)
def test_unknown_values_are_assumed_aloud(program, rows, assumption):
    graph = trace(program, X)
    assert shape(graph)[0] == rows
    assert graph.guessed
    assert assumption in graph.assumptions[-1] and "test_data_dependent.py:" in graph.assumptions[-1]


def test_a_mask_on_meta_is_assumed_to_be_full():
    graph = lcm.capture(lambda x, mask: x[mask], X, {"mask": MASK.to("meta")}, device="h100")
    assert shape(graph) == (6, 8) and "mask, which is on meta" in graph.assumptions[0]


def test_what_steers_nothing_is_no_guess():
    def program(x):
        skipped = torch.rand([]) < 0.0
        return f"{x.sum().item() / 2:.3f} {x.mean():.3f}", None if skipped else x

    graph = trace(program, X)
    assert sum(node.sync for node in graph.nodes) == 2
    assert not graph.guessed


def test_an_assumption_that_the_program_rejects_is_turned_round():
    def program(x):
        if (x < 0).any():
            raise ValueError("negative")
        while x.norm() > 1:
            x = x / 2
        return x

    assert "holds nowhere" in trace(program, X).assumptions[0]


def test_a_loop_that_never_ends_names_its_line(monkeypatch):
    def program(x):
        while x.sum().item() != 3:
            x = x + 1

    monkeypatch.setattr("lcm.tracing.data_dependent._MAX_GUESSES_A_LINE", 20)
    with pytest.raises(lcm.LcmError, match=r"test_data_dependent.py:\d+ loops on values"):
        trace(program, X)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for expert, mask in zip(self.experts, F.one_hot(chosen, 4).permute(2, 1, 0), strict=True):
            slot, token = torch.where(mask)
            output.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return output


def test_tokens_are_routed_evenly_among_experts():
    graph = trace(Experts(), X, train=True, loss=torch.sum)
    tokens = [node.op.outputs[0].shape[0] for node in graph.nodes if node.name == "aten.addmm"]
    assert tokens == [6, 3, 3, 3, 3]
    assert sum(node.sync for node in graph.nodes) == 4
    assert "balanced routing" in graph.assumptions[0]


HUGE = 2**36


@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (torch.unique, [(HUGE,)]),
        (lambda x: x.unique(return_inverse=True, return_counts=True), [(HUGE,)] * 3),
        (lambda x: x.view(-1, 4).unique(dim=0, return_counts=True), [(HUGE // 4, 4), (HUGE // 4,)]),
        (lambda x: x.to(torch.uint8).unique(), [(256,)]),
        (torch.unique_consecutive, [(HUGE,)]),
        (lambda x: x.bincount(minlength=7), [(7,)]),
        (lambda x: torch.tensor([HUGE]).bincount(), [(HUGE + 1,)]),
        (lambda x: x.repeat_interleave(x), [(HUGE,)]),
        (lambda x: torch.tensor([HUGE, 2]).repeat_interleave(torch.tensor([HUGE, 2])), [(HUGE + 2,)]),
        (lambda x: torch.ones(1).expand(HUGE).nonzero(), [(HUGE, 1)]),
        (lambda x: torch.ones(1).expand(HUGE).unique(), [(2**32,)]),
        (lambda x: x[: torch.ones(1).expand(HUGE).allclose(torch.ones(1).expand(HUGE)) + 1], [(2,)]),
        (lambda x: x[: len(x.bfloat16().numpy()) // 2], [(HUGE // 2,)]),
    ],
)
def test_nothing_is_computed_at_a_size_that_no_machine_holds(program, shapes):
    graph = lcm.capture(program, torch.empty(HUGE, dtype=torch.int64, device="meta"), device="h100")
    assert [spec.shape for _, spec in graph.outputs] == shapes


def test_a_huge_list_is_refused():
    with pytest.raises(lcm.LcmError, match="tolist"):
        lcm.capture(lambda x: x.tolist(), torch.empty(HUGE, device="meta"), device="h100")
