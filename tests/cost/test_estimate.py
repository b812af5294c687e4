import math
import operator

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lcm.cost import Estimate
from lcm.cost.estimate import total
from lcm.cost.export import plain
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


def predicted(value, low, high):
    return Estimate(value, low, high, "predicted")


A, B, OPEN = predicted(8, 6, 12), predicted(2, 1, 4), predicted(2, 1, math.inf)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (A + B, (10, 7, 16)),
        (A - B, (6, 2, 11)),
        (1 + A, (9, 7, 13)),
        (20 - A, (12, 8, 14)),
        (sum([A, B, B]), (12, 8, 20)),
        (A * B, (16, 6, 48)),
        (A / B, (4, 1.5, 12)),
        (A / -2, (-4, -6, -3)),
        (24 / A, (3, 2, 4)),
        (np.float32(24) / A, (3, 2, 4)),
        (A - OPEN, (6, -math.inf, 11)),
        (OPEN * 0, (0, 0, 0)),
        (1 / OPEN, (0.5, 0, 1)),
        (OPEN / OPEN, (1, 0, math.inf)),
        (A / predicted(2, 0, 4), (4, 1.5, math.inf)),
        (A / predicted(-2, -4, 0), (-4, -math.inf, -1.5)),
        (A / predicted(2, -1, 4), (4, -math.inf, math.inf)),
        (0 / predicted(2, -1, 4), (0, 0, 0)),
        (predicted(2, -1, 4) / B, (1, -1, 4)),
    ],
)
def test_arithmetic_carries_the_bounds(result, expected):
    assert result == predicted(*expected)


@st.composite
def estimates_with_a_point_inside(draw):
    low, first, second, high = sorted(draw(st.lists(st.integers(-9, 9), min_size=4, max_size=4)))
    value, point = draw(st.permutations([first, second]))
    low, high = draw(st.sampled_from([low, -math.inf])), draw(st.sampled_from([high, math.inf]))
    return predicted(value, low, high), point


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
@given(estimates_with_a_point_inside(), estimates_with_a_point_inside())
def test_whatever_the_operands_allow_lies_within_the_result(operation, left, right):
    assume(right[0].value and right[1])
    result = operation(left[0], right[0])
    assert result.low <= operation(left[1], right[1]) <= result.high
    assert result.low <= result.value <= result.high


def test_a_result_says_where_its_parts_came_from():
    measured = Estimate(1, 1, 2, "measured")
    assert {each.source for each in (measured + A, measured - A, measured / A, A * measured)} == {"mixed"}
    assert {each.source for each in (sum([measured] * 2), 1 / measured, 3 - measured)} == {"measured"}


def test_what_has_no_result_raises_as_for_a_number():
    with pytest.raises(ZeroDivisionError):
        A / predicted(0, -1, 1)
    with pytest.raises(TypeError):
        A + "1"


def test_a_missing_lower_bound_is_put_in_words_and_is_null_in_json():
    assert duration(A - OPEN) == "6.00 ms (at most 11.0, unknown below)"
    assert str(OPEN - OPEN) == "0 (unbounded)"
    assert plain(A - OPEN)["low"] is None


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
