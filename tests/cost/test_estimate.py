import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcm.cost import Estimate
from lcm.cost.estimate import total
from lcm.units import duration, percent, significant, size


def test_an_estimate_orders_and_converts_by_its_value():
    narrow, wide = Estimate(3, 2.9, 3.1, "measured"), Estimate(2, 1, 9, "predicted")
    assert sorted([narrow, wide]) == [wide, narrow]
    assert 2.5 < narrow <= 3
    assert float(wide) == 2.0
    assert f"{narrow:.2f}" == "3.00"
    assert str(wide) == "2.00 (1.00 to 9.00)"


@given(st.floats(-1e6, 1e6))
def test_scaling_keeps_the_value_inside_its_interval(factor):
    scaled = Estimate(2, 1, 4, "predicted") * factor
    assert scaled.low <= scaled.value == 2 * factor <= scaled.high


def test_a_total_adds_the_bounds_and_says_where_its_parts_came_from():
    measured, predicted = Estimate(1, 1, 2, "measured"), Estimate(2, 1, 3, "predicted")
    assert total([measured, None, predicted]) == Estimate(3, 2, 5, "mixed")
    assert total([measured, Estimate.exact(0, "analytic")]).source == "measured"
    assert total([None]) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (significant(1234.5), "1,230"),
        (significant(0.09996), "0.100"),
        (duration(0.01234), "12.3 us"),
        (duration(1e-5), "0.0100 us"),
        (duration(Estimate(2380, 2100, 2700, "predicted")), "2.38 s (2.10 to 2.70)"),
        (duration(0), "0 ms"),
        (duration(None), "unknown"),
        (size(12), "12 B"),
        (size(-3 * 2**29), "-1.50 GiB"),
        (percent(0.001), "<1%"),
    ],
)
def test_only_significant_digits_are_shown(text, expected):
    assert text == expected
