"""Keeping a program that lcm runs from changing the user's files."""

from lcm.tracing.saving.diversion import diverted, is_diverting, is_replacement, writes_diverted

__all__ = ["diverted", "is_diverting", "is_replacement", "writes_diverted"]
