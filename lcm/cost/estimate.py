"""A number with its interval and its origin."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from lcm.units import significant

Source = Literal["predicted", "measured", "mixed", "analytic"]


@dataclass(frozen=True, slots=True)
class Estimate:
    """`low` and `high` bound a 90% interval. It orders and converts to float by its value.

    `high` is infinite where nothing bounds the number from above.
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

    def __mul__(self, factor: float) -> "Estimate":
        if not isinstance(factor, Real):
            return NotImplemented
        low, high = sorted((self.low * factor, self.high * factor if factor else 0))
        return Estimate(self.value * factor, low, high, self.source)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Estimate":
        return self * (1 / divisor) if isinstance(divisor, Real) else NotImplemented

    def __format__(self, spec: str) -> str:
        """With a format spec, the value alone. Without, the value and its interval."""
        if spec:
            return format(self.value, spec)
        value, low, high = map(significant, (self.value, self.low, self.high))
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
        joint_source([estimate.source for estimate in known if estimate.high] or [known[0].source]),
    )


def joint_source(sources: Iterable[Source]) -> Source:
    """The source of a number that is made of numbers from `sources`."""
    distinct = set(sources)
    if len(distinct) == 1:
        return distinct.pop()
    return "mixed" if distinct & {"measured", "mixed"} else "predicted"
