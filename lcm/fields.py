"""Two kinds of dataclass field that do a little more than hold a value."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Row = TypeVar("Row")


class _Field:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name


class Deferred(_Field, Generic[T]):
    """It takes a value, or a function that is called for the value when that is first read."""

    def __init__(self, default: Any = None) -> None:
        self._default = default

    def __get__(self, record: object, owner: type) -> T:
        value = self._default if record is None else record.__dict__[self._name]
        if callable(value):
            value = record.__dict__[self._name] = value()
        return value

    def __set__(self, record: object, value: T | Callable[[], T]) -> None:
        record.__dict__[self._name] = value


class Tabulated(_Field, Generic[Row, T]):
    """It takes any rows, and holds them as a table of this type. By default it is empty."""

    def __init__(self, table: type[T]) -> None:
        self._table: Any = table

    def __get__(self, record: object, owner: type) -> T:
        return self._table() if record is None else record.__dict__[self._name]

    def __set__(self, record: object, rows: Iterable[Row]) -> None:
        record.__dict__[self._name] = rows if type(rows) is self._table else self._table(rows)
