import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcm.analytic.queues import queues_ms
from tests.samples import GIB, about, sample_cost


def slices_by_track(cost):
    events = json.loads(cost.to_timeline())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    return {name: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid, name in names.items()}


def test_the_device_starts_each_op_once_it_is_issued_and_the_last_is_done():
    tracks = slices_by_track(sample_cost())
    assert [event["ts"] for event in tracks["host"]] == [0, 500, 1000, 1500]
    assert [(event["ts"], event["dur"]) for event in tracks["device"]][:2] == [(500, 4000), (4500, 1000)]
    assert [event["name"] for event in tracks["modules"]][:5] == ["forward", "body", "0", "linear", "act"]


def test_memory_is_a_counter_for_each_kind():
    events = json.loads(sample_cost().to_timeline())["traceEvents"]
    assert [e["args"]["bytes"] / GIB for e in events if e["name"] == "activation"] == [1, 2, 3, 1]


times_ms = st.floats(0.001, 5)


@given(
    st.lists(st.tuples(times_ms, times_ms, st.booleans(), st.sampled_from(["", "a", "a.b", "c"])), min_size=1)
)
def test_slices_nest_and_end_where_the_two_queues_do(calls):
    first = sample_cost().ops[0]
    ops = [
        replace(first, id=i, host_time_ms=about(host), time_ms=about(device), sync=sync, module=module)
        for i, (host, device, sync, module) in enumerate(calls)
    ]
    tracks = slices_by_track(sample_cost(_ops=lambda: ops))
    host, device, syncs, _ = map(np.array, zip(*calls, strict=True))
    last = tracks["device"][-1]
    assert (last["ts"] + last["dur"]) / 1e3 == pytest.approx(
        queues_ms(host, device, np.flatnonzero(syncs)), abs=1e-4
    )
    for events in tracks.values():
        spans = [(round(e["ts"] * 1e3), round((e["ts"] + e["dur"]) * 1e3)) for e in events]
        assert all(
            end <= later or later_end <= end for (_, end), (later, later_end) in combinations(spans, 2)
        )
