"""Whether a step fits, for a graph whose cache is more than twice its peak."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lcm
from lcm.analytic.allocator import MIB
from lcm.analytic.memory import context
from lcm.cost.fit import EXPANDABLE_HELPS
from lcm.devices import resolve_device
from lcm.graph import Graph, Node, Op, Storage
from lcm.predictor.footprint import fit_reasons, footprint

GIB = 2**30
H100 = resolve_device("h100")
GROWING = Graph(
    (Node(Op("aten.relu")),) * 3,
    tuple(Storage(size * MIB, allocated_at=at, freed_after=at) for at, size in enumerate((200, 300, 400))),
)


def within(room_mib, workspace_mib=0):
    forecast = SimpleNamespace(
        graph=GROWING,
        workspace_bytes=np.array([0, 0, workspace_mib * MIB]),
        workspace_spread=np.full(3, np.log(2)),
        unbacked=np.zeros(3, bool),
        peak_spread=0.01,
        reserved_spread=0.05,
        memory_factor=1.0,
    )
    capacity_bytes = context(H100, GROWING).value + room_mib * MIB
    memory = footprint(forecast, H100, capacity_bytes)
    return memory, " ".join(fit_reasons(memory, capacity_bytes))


@pytest.mark.parametrize(
    ("room_mib", "left_mib", "reason"),
    [
        (1000, 100, ""),
        (500, 100, "It fits only as the allocator gives its cache back"),
        (410, 10, "Whether it fits is too close to call"),
        (300, -100, "It does not fit"),
    ],
)
def test_the_cache_gives_way_where_memory_is_short(room_mib, left_mib, reason):
    memory, said = within(room_mib)
    assert (memory.peak_bytes.value, memory.reserved_bytes.value) == (400 * MIB, 900 * MIB)
    assert memory.headroom_bytes.value / MIB == pytest.approx(left_mib, abs=3)
    assert said.startswith(reason) and bool(said) == bool(reason)


def test_a_large_workspace_widens_the_peaks_interval():
    peak = within(2000, workspace_mib=100)[0].peak_bytes
    assert [peak.low / MIB, peak.value / MIB, peak.high / MIB] == pytest.approx([450, 500, 600], abs=1)


def scattered(x):
    """Two tensors of 1 GiB pin the segments of two dead ones of 4 GiB, and then one of 5 GiB is made."""
    kept = []
    dead = [x.new_zeros(GIB), x.new_zeros(GIB)]
    for _ in range(2):
        dead.pop()
        kept.append(x.new_zeros(GIB // 4))
        kept.append(x.new_zeros(3 * GIB // 4))
    del kept[1::2]
    return x.new_zeros(5 * GIB // 4), kept


def predict(program, limit_gib, **options):
    x = torch.empty(1, device="meta")
    return lcm.predict(program, x, device="h100", store=None, memory_limit_bytes=limit_gib * GIB, **options)


def test_expandable_segments_are_advised_only_where_they_help():
    plain, expanded = (predict(scattered, 10, expandable_segments=on) for on in (False, True))
    assert [cost.least_memory_bytes.value / GIB for cost in (plain, expanded)] == pytest.approx(
        [13, 8], abs=0.1
    )
    assert (plain.fit_verdict, expanded.fit_verdict) == ("does not fit", "fits")
    assert "does not fit" in plain.to_html() and EXPANDABLE_HELPS in plain.reasons
    assert EXPANDABLE_HELPS not in predict(scattered, 7, expandable_segments=False).reasons
    assert "expandable_segments:True" in str(expanded) and expanded.to_dict()["expandable_segments"]


@pytest.mark.parametrize(
    ("general", "cuda", "on"),
    [
        ("max_split_size_mb:64, expandable_segments: True", None, True),
        (None, "expandable_segments:True", True),
        ("expandable_segments:True", "expandable_segments:False", False),
        (None, None, False),
    ],
)
def test_the_allocators_setting_follows_the_environment(monkeypatch, general, cuda, on):
    for name, value in {"PYTORCH_ALLOC_CONF": general, "PYTORCH_CUDA_ALLOC_CONF": cuda}.items():
        monkeypatch.delenv(name, raising=False)
        if value:
            monkeypatch.setenv(name, value)
    predictor = lcm.Predictor(device="h100", store=None)
    assert predictor.expandable_segments is on
    assert predictor.with_options(expandable_segments=not on).expandable_segments is not on


@pytest.mark.parametrize("compile", [False, True])
def test_weights_get_no_margin(compile):
    model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384, False, "meta") for _ in range(20)))
    x = torch.empty(1, 16384, device="meta")
    cost = lcm.predict(model, x, device="h100", store=None, compile=compile, memory_limit_bytes=20.8 * GIB)
    assert cost.fits
    for estimate in (cost.peak_memory_bytes, cost.reserved_memory_bytes, cost.least_memory_bytes):
        assert 20 * GIB <= estimate.low <= estimate.high < 20 * GIB + 48 * MIB
