"""The answers: estimates, and the cost of an op and of a step."""

from lcm.cost.cost import Cost, MemoryProfile
from lcm.cost.estimate import Estimate, Source
from lcm.cost.ops import OpCost

__all__ = ["Cost", "Estimate", "MemoryProfile", "OpCost", "Source"]
