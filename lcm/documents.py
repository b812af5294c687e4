"""From a JSON object to the fields of a frozen record."""

from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

Check = Callable[[Any], bool]

_NUMBERS = (float, int, bool)
_PLAIN: dict[Any, Check] = {
    NoneType: lambda value: value is None,
    bool: lambda value: value in (False, True),
    str: lambda value: isinstance(value, str),
    **dict.fromkeys([int, float], lambda value: type(value) in _NUMBERS and abs(value) < 2**63),
}


def known_fields(record_type: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop unknown fields, which a later release may add without raising the format's version."""
    known = _checks(record_type)
    return {name: value for name, value in values.items() if name in known}


def checked_fields(record_type: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The known fields. One of a wrong type, or a number that is not finite, raises ValueError."""
    fields, checks = known_fields(record_type, values), _checks(record_type)
    for name, value in fields.items():
        if not checks[name](value):
            raise ValueError(f"its {name} is {value!r:.40}")
    return fields


@cache
def _checks(record_type: type) -> dict[str, Check]:
    return {name: _check(hint) for name, hint in get_type_hints(record_type).items()}


def _check(hint: Any) -> Check:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType) and parts[1:] == (NoneType,):
        present = _check(parts[0])
        return lambda value: value is None or present(value)
    if origin in (Union, UnionType):
        choices = [_check(part) for part in parts]
        return lambda value: any(check(value) for check in choices)
    if origin is tuple:
        item = _check(parts[0])
        any_length = parts[-1] is Ellipsis
        return lambda value: (
            isinstance(value, tuple) and (any_length or len(value) == len(parts)) and all(map(item, value))
        )
    return _PLAIN.get(type(parts[0]) if origin is Literal else hint, lambda _: True)
