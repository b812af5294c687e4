"""Keeping a program that lcm runs from changing the user's files."""

from lcm.tracing.saving.diversion import (
    divert_library,
    diverted,
    is_diverting,
    is_replacement,
    path_to_read,
    undiverted,
    writes_diverted,
)
from lcm.tracing.saving.overlay import Overlay

__all__ = [
    "Overlay",
    "divert_library",
    "diverted",
    "is_diverting",
    "is_replacement",
    "path_to_read",
    "undiverted",
    "writes_diverted",
]
