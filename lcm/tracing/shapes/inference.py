"""Finding an op's results: by its rule, as a pointwise or in-place op, or by its meta kernel."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from lcm.graph import TensorSpec
from lcm.tracing import internals, layouts
from lcm.tracing.layouts import DTYPE_NAMES, DTYPES
from lcm.tracing.schema import Schema, read_schema
from lcm.tracing.shapes.registry import RULES, check

_MAX_TRIAL_BYTES = 2**26
_SCALAR = TensorSpec((), (), "float32")
# Their kernels hand the first two operands to TensorIterator in the other order.
_SWAPPED = frozenset({"aten.threshold_backward", "aten.leaky_relu_backward", "aten.rsub"})
_SCALARS = frozenset({type(None), bool, int, float, str})
_result_dtypes: dict[tuple[Any, ...], str | None] = {}


def infer(schema: Schema, arguments: dict[str, Any], cuda: bool) -> Any:
    """What the op returns, with specs for tensors."""
    result: Any = NotImplemented
    if rule := RULES.get(schema.key):
        result = rule(**arguments, cuda=cuda)
    elif schema.pointwise:
        result = _pointwise(schema, arguments)
    elif schema.in_place:
        result = arguments["self"] if schema.sources else None
    elif schema.name.startswith("aten._foreach_") and not schema.written:
        # The first is a number in `_foreach_pow(2, tensors)`.
        lists = [each for each in arguments.values() if isinstance(each, list | tuple)]
        result = [layouts.like(spec) for spec in lists[0]] if "self" in arguments else NotImplemented
    return _run(schema, arguments, _on_meta, "meta") if result is NotImplemented else result


def run_for_real(schema: Schema, arguments: dict[str, Any]) -> Any:
    """The last resort for an op without a meta kernel: its results on zeros, on the CPU."""
    specs: list[TensorSpec] = []
    map_leaves(specs.append, TensorSpec, list(arguments.values()))
    if sum(spec.span_bytes for spec in specs) > _MAX_TRIAL_BYTES:
        raise NotImplementedError("its inputs are too large for a trial")

    def zeros(spec: TensorSpec) -> torch.Tensor:
        flat = torch.zeros(spec.span_bytes // spec.item_bytes, dtype=DTYPES[spec.dtype], device="cpu")
        return flat.as_strided(spec.shape, spec.strides, spec.offset)

    tensors = {name: map_leaves(zeros, TensorSpec, value) for name, value in arguments.items()}
    with internals.intercepting(_ShapeTrial(schema.func)):
        return map_leaves(layouts.spec_of, torch.Tensor, schema.call(tensors, "cpu"))


class _ShapeTrial:
    """A dispatch mode that stops an op's kernel before it makes a large tensor."""

    def __init__(self, func: internals.Overload) -> None:
        self._func = func

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        specs: list[TensorSpec] = []
        if func is self._func or func.namespace != "aten":
            with internals.intercepting(self):
                return internals.call_cpu_kernel(func, *args, **kwargs)
        schema = read_schema(func)
        with suppress(RuntimeError):  # It has no meta kernel either.
            given = schema.bind(args, kwargs).items()
            arguments = {name: map_leaves(layouts.spec_of, torch.Tensor, value) for name, value in given}
            map_leaves(specs.append, TensorSpec, _run(schema, arguments, _on_meta, "meta"))
        if sum(spec.span_bytes for spec in specs) > 4 * _MAX_TRIAL_BYTES:
            raise NotImplementedError("its results are too large for a trial")
        return func(*args, **kwargs)


def map_leaves(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """Apply `function` to each `kind` in nested lists and tuples."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple) and not isinstance(value, TensorSpec):
        items = [item if type(item) is int else map_leaves(function, kind, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _run(schema: Schema, arguments: dict[str, Any], make: Callable[[TensorSpec], Any], device: str) -> Any:
    tensors = {name: map_leaves(make, TensorSpec, value) for name, value in arguments.items()}
    return map_leaves(layouts.spec_of, torch.Tensor, schema.call(tensors, device))


def _on_meta(spec: TensorSpec) -> torch.Tensor:
    return _boundless(spec.dtype).as_strided(spec.shape, spec.strides, spec.offset)


@cache
def _boundless(dtype: str) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(2**56, dtype=DTYPES[dtype], device="meta")


def _pointwise(schema: Schema, arguments: dict[str, Any]) -> Any:
    operands = [value for value in arguments.values() if type(value) is TensorSpec]
    dtype = _result_dtype(schema, arguments)
    if dtype is None or not operands:
        return NotImplemented
    if schema.in_place:
        own = operands[0]
        shape = layouts.broadcast([operand.shape for operand in operands])
        check(shape == own.shape, f"a result of shape {list(shape)} cannot be written into {{}}", own)
        return own
    if schema.name in _SWAPPED:
        operands.reverse()
    if len(operands) == 1 and "other" in arguments:
        operands.append(_SCALAR)
    return layouts.elementwise(operands, dtype)


def _result_dtype(schema: Schema, arguments: dict[str, Any]) -> str | None:
    """Type promotion has many rules, so ask the real kernel, once, on one element."""
    kinds = ((v.dtype, not v.shape) if type(v) is TensorSpec else type(v) for v in arguments.values())
    key = (schema.key, torch.get_default_dtype(), *kinds)
    if key not in _result_dtypes:

        def one(spec: TensorSpec) -> torch.Tensor:
            return torch.ones((1,) if spec.shape else (), dtype=DTYPES[spec.dtype], device="cpu")

        try:
            result = schema.call(
                {name: map_leaves(one, TensorSpec, v) for name, v in arguments.items()}, "cpu"
            )
            _result_dtypes[key] = DTYPE_NAMES[result.dtype]
        except (RuntimeError, IndexError):
            return None
    return _result_dtypes[key]
