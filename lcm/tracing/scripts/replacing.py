"""Replacing functions for good, also in libraries that the script has yet to import.

The process ends with the script, so nothing is put back.
"""

import importlib._bootstrap
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from lcm.tracing.saving import divert_library


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` takes the original and its arguments."""
    original = getattr(owner, name)

    @wraps(original, updated=())
    def replaced(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, replaced)


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class ImportWatch:
    """It changes a module as soon as that has run, before any other can import a name from it."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[Any], None]]] = defaultdict(list)
        # A finder would have to stand in for the loaders, which libraries inspect.
        wrap(importlib._bootstrap, "_load_unlocked", self._load)

    def after(self, name: str, change: Callable[[Any], None]) -> None:
        if name in sys.modules:
            change(sys.modules[name])
        else:
            self._waiting[name].append(change)

    def _load(self, load: Callable[[Any], ModuleType], spec: Any) -> ModuleType:
        module = load(spec)
        divert_library(spec.name)
        for change in self._waiting.pop(spec.name, ()):
            change(module)
        return module
