import pytest
import torch

from lcm import LcmError
from lcm.planning import largest_fit

GIB = 2**30


def test_the_largest_batch_fits_by_its_upper_bound_and_the_next_does_not(decoder, h100):
    model, _ = decoder(depth=1)

    def make(batch):
        return model, (torch.zeros(batch, 1024, dtype=torch.int64),)

    found = largest_fit(make, predictor=h100, train=True)
    assert found.cost.fits and found.cost.batch_size == found.size and "lack" in found.limit
    assert not h100.predict(*make(found.size + 1), train=True).fits
    assert largest_fit(make, multiple_of=16, predictor=h100, train=True).size == found.size // 16 * 16
    assert largest_fit(make, at_most=5, predictor=h100).size == 5
    with pytest.raises(LcmError, match="Not even a size of 1"):
        largest_fit(make, device="h100", store=None, memory_limit_bytes=GIB // 8)


def test_the_longest_sequence_stops_where_the_model_does(h100):
    positions = torch.empty(300, 8, device="meta")
    found = largest_fit(
        lambda n: (lambda x: x + positions[:n], (torch.empty(n, 8, device="meta"),)), predictor=h100
    )
    assert found.size == 300 and found.limit.startswith("At 301")
