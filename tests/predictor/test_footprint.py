"""Whether a step fits, for a graph whose cache is more than twice its peak."""

from types import SimpleNamespace

import numpy as np
import pytest

from lcm.analytic.allocator import MIB
from lcm.analytic.memory import context_bytes
from lcm.devices import resolve_device
from lcm.graph import Graph, Node, Op, Storage
from lcm.predictor.footprint import fit_reasons, footprint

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
        peak_spread=0.01,
        reserved_spread=0.05,
        memory_factor=1.0,
    )
    capacity_bytes = context_bytes(H100) + room_mib * MIB
    memory = footprint(forecast, H100, capacity_bytes)
    return memory, " ".join(fit_reasons(memory, H100, capacity_bytes))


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
