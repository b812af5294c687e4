"""A number with its interval and its origin."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from lcm.units import significant

Source = Literal["predicted", "measured", "mixed", "analytic"]


@dataclass(frozen=True, slots=True)
class Estimate:
    """`low` and `high` bound a 90% interval. It orders and converts to float by its value.

    A bound is infinite where nothing limits the number on that side. Arithmetic gives the least and the
    greatest result that the bounds allow, so errors are taken to add up, and never to cancel.
    """

    value: float
    low: float
    high: float
    source: Source

    @classmethod
    def exact(cls, value: float, source: Source) -> "Estimate":
        return cls(value, value, value, source)

    @property
    def relative_half_width(self) -> float:
        """What a tolerance is compared with."""
        if self.high == self.low:
            return 0.0
        return (self.high - self.low) / (2 * abs(self.value)) if self.value else math.inf

    def __float__(self) -> float:
        return float(self.value)

    def __lt__(self, other: Any) -> bool:
        return self.value < float(other) if isinstance(other, Estimate | Real) else NotImplemented

    def __le__(self, other: Any) -> bool:
        return self.value <= float(other) if isinstance(other, Estimate | Real) else NotImplemented

    def __gt__(self, other: Any) -> bool:
        return self.value > float(other) if isinstance(other, Estimate | Real) else NotImplemented

    def __ge__(self, other: Any) -> bool:
        return self.value >= float(other) if isinstance(other, Estimate | Real) else NotImplemented

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, -self.high, -self.low, self.source)

    def __add__(self, other: "Estimate | float") -> "Estimate":
        if (term := self._operand(other)) is None:
            return NotImplemented
        source = _source_of_sum((self, term))
        return Estimate(self.value + term.value, self.low + term.low, self.high + term.high, source)

    __radd__ = __add__

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        return NotImplemented if (term := self._operand(other)) is None else self + -term

    def __rsub__(self, other: float) -> "Estimate":
        return NotImplemented if (term := self._operand(other)) is None else term - self

    def __mul__(self, factor: "Estimate | float") -> "Estimate":
        if (by := self._operand(factor)) is None:
            return NotImplemented
        # An infinite bound stands for some finite number, so zero times it is zero.
        ends = [a * b if a and b else 0 for a in (self.low, self.high) for b in (by.low, by.high)]
        source = joint_source((self.source, by.source))
        return Estimate(self.value * by.value, min(ends), max(ends), source)

    __rmul__ = __mul__

    def __truediv__(self, divisor: "Estimate | float") -> "Estimate":
        if (by := self._operand(divisor)) is None:
            return NotImplemented
        if not by.value:
            raise ZeroDivisionError("division of an Estimate by zero")
        if by.value < 0:
            return -self / -by
        if by.low < 0 and (self.low or self.high):  # It may be next to zero, on either side.
            low, high = -math.inf, math.inf
        else:
            low = _quotient(self.low, by.high if self.low >= 0 else by.low)
            high = _quotient(self.high, by.low if self.high >= 0 else by.high)
        return Estimate(self.value / by.value, low, high, joint_source((self.source, by.source)))

    def __rtruediv__(self, other: float) -> "Estimate":
        return NotImplemented if (dividend := self._operand(other)) is None else dividend / self

    def _operand(self, other: Any) -> "Estimate | None":
        """A plain number is exact, and leaves the source as it is."""
        if isinstance(other, Estimate):
            return other
        number: Any = other
        return Estimate.exact(number, self.source) if isinstance(other, Real) else None

    def __format__(self, spec: str) -> str:
        """With a format spec, the value alone. Without, the value and its interval."""
        if spec:
            return format(self.value, spec)
        value, low, high = map(significant, (self.value, self.low, self.high))
        if self.low == -math.inf:
            return f"{value} ({'unbounded' if self.high == math.inf else f'at most {high}, unknown below'})"
        if self.high == math.inf:
            return f"{value} (at least {low}, unknown above)"
        return value if low == high else f"{value} ({low} to {high})"

    def __str__(self) -> str:
        return format(self)


def total(estimates: Iterable[Estimate | None]) -> Estimate | None:
    """The sum of those that are known. Errors are taken to add up, not to cancel."""
    known = [estimate for estimate in estimates if estimate is not None]
    if not known:
        return None
    return Estimate(
        sum(estimate.value for estimate in known),
        sum(estimate.low for estimate in known),
        sum(estimate.high for estimate in known),
        _source_of_sum(known),
    )


def joint_source(sources: Iterable[Source]) -> Source:
    """The source of a number that is made of numbers from `sources`."""
    distinct = set(sources)
    if len(distinct) == 1:
        return distinct.pop()
    return "mixed" if distinct & {"measured", "mixed"} else "predicted"


def _source_of_sum(terms: Sequence[Estimate]) -> Source:
    """A term that is surely zero has no say."""
    return joint_source([term.source for term in terms if term.high or term.low] or [terms[0].source])


def _quotient(dividend: float, divisor: float) -> float:
    """Of two bounds. A divisor of zero is approached from above."""
    if not dividend:
        return 0.0
    return dividend / divisor if divisor else math.copysign(math.inf, dividend)
