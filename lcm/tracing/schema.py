"""What an op's schema and tags say, read once."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from lcm.tracing import internals
from lcm.tracing.internals import Overload

# Their results share an argument's storage although the schema does not say so.
_UNDECLARED_VIEWS: dict[str, tuple[str | None, ...]] = {
    "aten._unsafe_view": ("self",),
    "aten.unsafe_split": ("self",),
    "aten.unsafe_split_with_sizes": ("self",),
    "aten._cudnn_rnn": (None, None, None, None, "weight_buf"),
}
# TensorIterator lays out their results, and their meta kernels do so otherwise.
_ACTIVATIONS = "elu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish softplus softshrink"
_UNTAGGED_POINTWISE = frozenset(f"{name}_backward.default" for name in _ACTIVATIONS.split())
# A schema gives these defaults as numbers.
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "dtype": {4: torch.int64, 6: torch.float32},
    "memory_format": {0: torch.contiguous_format},
    "layout": {0: torch.strided},
}


@dataclass(frozen=True, eq=False)
class Schema:
    func: Overload
    name: str
    """Such as "aten.sum"."""
    overload: str
    key: str
    """Such as "sum.dim_IntList", or "mm" for a default overload. Other namespaces stay in the name."""
    defaults: dict[str, Any]
    """Every argument, in order."""
    sources: tuple[str | None, ...]
    """For each result, the argument whose storage it shares."""
    written: tuple[str, ...]
    """The arguments that it changes."""
    restrides: bool = False
    """It changes an argument's sizes or strides, and not its values."""
    in_place: bool = False
    pointwise: bool = False
    random: bool = False
    composite: bool = False

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs

    def call(self, arguments: dict[str, Any], device: str) -> Any:
        """Run it with any new tensors on `device`."""
        if "device" in arguments:
            arguments = arguments | {"device": torch.device(device)}
        if arguments.get("pin_memory"):
            arguments = arguments | {"pin_memory": False}
        return self.func(**arguments)


@lru_cache(maxsize=4096)
def read_schema(func: Overload) -> Schema:
    schema, tags = internals.schema_of(func), func.tags
    name = schema.name.replace("::", ".")
    aliased = [argument for argument in schema.arguments if argument.alias_info]
    written = tuple(argument.name for argument in aliased if argument.alias_info.is_write)
    sources = _UNDECLARED_VIEWS.get(name) or tuple(_source(result, aliased) for result in schema.returns)
    restrides = torch.Tag.inplace_view in tags
    pointwise = torch.Tag.pointwise in tags or func.__name__ in _UNTAGGED_POINTWISE
    builtin = name.startswith("aten.")
    in_place = builtin and name.endswith("_") and written[:1] == ("self",) and not restrides
    return Schema(
        func=func,
        name=name,
        overload=schema.overload_name or "default",
        key=".".join(filter(None, (name.removeprefix("aten."), schema.overload_name))),
        defaults={argument.name: _default(argument) for argument in schema.arguments},
        sources=sources,
        written=written,
        restrides=restrides,
        in_place=in_place and len(sources) <= 1,
        pointwise=builtin and pointwise and len(sources) == 1 and (in_place or not written),
        random=torch.Tag.nondeterministic_seeded in tags,
        composite=internals.is_composite(func),
    )


def _source(result: Any, aliased: list[Any]) -> str | None:
    if not result.alias_info:
        return None
    # A list of views, as split returns, has its alias set on the elements, where Python cannot read it.
    sets = result.alias_info.before_set
    return next((one.name for one in aliased if not sets or one.alias_info.before_set & sets), None)


def _default(argument: Any) -> Any:
    value = argument.default_value
    return _ENUMERATIONS.get(argument.name, {}).get(value, value) if type(value) is int else value
