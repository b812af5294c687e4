from dataclasses import replace

import pytest
import torch

import lcm
from lcm.devices import resolve_device


def slowdown(program, *shapes, **changes):
    """On a card that no label is from, so that only its datasheet speaks for it."""
    card = replace(resolve_device("rtx4090"), name="A new card")
    args = tuple(torch.empty(shape, device="meta") for shape in shapes)
    ample, changed = (
        lcm.predict(program, args, device=each, store=None).device_time_ms.value
        for each in (card, replace(card, **changes))
    )
    return changed / ample


def test_a_card_short_of_power_multiplies_slower_and_streams_as_fast():
    assert 1.3 < slowdown(torch.mm, (8192, 8192), (8192, 8192), power_w=200) < 1.8
    assert slowdown(torch.relu, (2**28,), power_w=200) == pytest.approx(1, abs=0.06)


def test_ecc_on_gddr_streams_slower_and_multiplies_as_fast():
    assert 1.15 < slowdown(torch.relu, (2**28,), inline_ecc=True) < 1.25
    assert slowdown(torch.mm, (8192, 8192), (8192, 8192), inline_ecc=True) == pytest.approx(1, abs=0.06)
