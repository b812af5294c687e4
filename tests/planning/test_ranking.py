import copy

import pytest
import torch
from torch import nn

import lcm
from lcm import Estimate, LcmError
from lcm.planning import kernel, rank
from tests.planning.programs import square


def test_ranking_skips_what_fails_or_does_not_fit(h100):
    broken = torch.mm, (torch.ones(2, 3),) * 2
    candidates = {
        "slow": square(8192),
        "huge": square(2**18),
        "broken": broken,
        "fast": square(2048),
        "odd": 7,
    }
    ranking = rank(candidates, predictor=h100)
    assert [candidate.key for candidate in ranking] == ["fast", "slow"] and ranking.contenders == (
        ranking.best,
    )
    assert set(ranking.skipped) == {"huge", "broken", "odd"} and "does not fit" in str(ranking)
    assert rank(map(square, (4096, 1024)), predictor=h100).best.key == 1
    for none_left in ([], [broken, square(2**18)]):
        with pytest.raises(LcmError, match=r"no candidates|All 2 candidates were skipped"):
            rank(none_left, predictor=h100)


class Scripted(lcm.Predictor):
    """Takes a kernel's FLOPs for its time within 20%, and its bytes for what measuring would find."""

    def predict_many(self, programs, /, *, errors="raise"):
        costs = []
        for graph in programs:
            guess, truth = (graph.nodes[0].op.arg(name) for name in ("flops", "bytes"))
            time_ms = Estimate(guess, 0.8 * guess, 1.2 * guess, "predicted")
            if self.fallback == "always":
                self.measured.append(guess)
                time_ms = Estimate.exact(truth, "measured")
            costs.append(lcm.Cost(self.device, time_ms))
        return costs


@pytest.mark.parametrize(
    ("times", "options", "measured", "winner"),
    [
        ({10: 10, 20: 20}, {}, [], 10),
        ({10: 11, 11: 9, 30: 30}, {}, [10, 11], 11),
        ({10: 8, 11: 11}, {}, [10], 10),
        ({10: 30, 14: 16.5, 20: 16, 50: 50}, {}, [10, 14, 20], 20),
        ({10: 10, 20: 20}, {"fallback": "always"}, [10, 20], 10),
        ({10: 11, 11: 9}, {"fallback": "never"}, [], 10),
        ({10: 11, 11: 9}, {"budget_s": 0}, [], 10),
        ({10: 11, 11: 9}, {"device": "h100"}, [], 10),
    ],
)
def test_only_those_that_overlap_the_best_are_measured(times, options, measured, winner):
    predictor = Scripted(**{"device": "cpu", "store": None, **options})
    predictor.measured = []
    graphs = {guess: kernel(flops=guess, moved_bytes=truth) for guess, truth in times.items()}
    assert rank(graphs, predictor=predictor).best.key == winner
    assert predictor.measured == measured


def test_a_close_call_is_really_measured(tmp_path):
    candidates = {size: square(size) for size in (200, 201, 4000)}
    ranking = rank(candidates, device="cpu", store=tmp_path / "store.db", budget_s=120)
    sources = {candidate.key: candidate.time_ms.source for candidate in ranking}
    assert "measured" in (sources[200], sources[201]) and sources[4000] == "predicted"


def test_outputs_are_checked_without_touching_the_users_state(h100):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), torch.randn(16, 8)
    candidates = {
        "first": (model, (x,)),
        "same": (copy.deepcopy(model), (x,)),
        "nearly": (lambda x: copy.deepcopy(model)(x) * 1.01, (x,)),
        "narrow": (nn.Linear(8, 4), (x,)),
    }
    random_state = torch.get_rng_state()
    ranking = rank(candidates, check_outputs=True, predictor=h100)
    assert (
        "differs" in ranking.skipped["nearly"] and "shapes" in ranking.skipped["narrow"] and len(ranking) == 2
    )
    assert set(rank(candidates, check_outputs=0.02, predictor=h100).skipped) == {"narrow"}
    assert model[1].num_batches_tracked == 0 and torch.equal(random_state, torch.get_rng_state())
    for unrunnable in (square(4), kernel(flops=1)):
        with pytest.raises(LcmError, match="cannot be checked"):
            rank([square(4, "cpu"), unrunnable], check_outputs=True, predictor=h100)
