"""An op: one call, described by shapes and attributes alone."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, wraps
from itertools import compress
from operator import mul
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Bytes an element, by torch's name for the dtype. The sub-byte integers occupy a byte each.
ITEM_BYTES: dict[str, int] = {
    **dict.fromkeys(["complex128"], 16),
    **dict.fromkeys(["float64", "int64", "uint64", "complex64"], 8),
    **dict.fromkeys(["float32", "int32", "uint32", "complex32", "qint32"], 4),
    **dict.fromkeys(["float16", "bfloat16", "int16", "uint16", "bits16"], 2),
    **dict.fromkeys(["bool", "int8", "uint8", "qint8", "quint8", "quint4x2", "bits8"], 1),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
    **dict.fromkeys(["float8_e8m0fnu", "float4_e2m1fn_x2"], 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
}


class TensorSpec(NamedTuple):
    """How a tensor lies in its storage. Strides and offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    offset: int = 0
    host: bool = False
    """It stays in host memory while the step runs on an accelerator, as Adam's step count does."""

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: str = "float32") -> "TensorSpec":
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= max(size, 1)
        return cls(tuple(shape), tuple(reversed(strides)), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def span_bytes(self) -> int:
        """The smallest storage that holds the tensor, its offset included."""
        return extent_of(self)[1]

    @property
    def touched_bytes(self) -> int:
        """The distinct bytes that reading it touches: broadcast and overlapping elements count once."""
        return extent_of(self)[0]


@lru_cache(maxsize=2**12)  # A spec recurs as the next op's input.
def extent_of(spec: TensorSpec) -> tuple[int, int, int]:
    """Its `touched_bytes`, `span_bytes` and `numel`."""
    shape, strides, dtype, offset, _ = spec
    if not (numel := math.prod(shape)):
        return 0, 0, 0
    distinct = math.prod(compress(shape, strides)) if 0 in strides else numel
    reach = sum(map(mul, shape, strides)) - sum(strides) + 1
    return min(distinct, reach) * ITEM_BYTES[dtype], (offset + reach) * ITEM_BYTES[dtype], numel


@dataclass(frozen=True, slots=True)
class Input:
    """A tensor argument: the op's input number `index`."""

    index: int


@dataclass(frozen=True, slots=True)
class Symbol:
    """An argument that is no plain value: a dtype, memory_format, layout, device, complex or object."""

    kind: str
    name: str


@dataclass(frozen=True, eq=False)
class Op:
    """A call without names. Two ops are equal when their signatures are.

    `args` holds every argument of the op's schema by name, in order, defaults included. A value is None,
    a bool, number or string, an `Input`, a `Symbol`, an `Op` (inside a fused op) or a tuple of these.
    """

    name: str
    args: tuple[tuple[str, Any], ...] = ()
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    """The tensors that it returns, flattened, without the Nones."""
    overload: str = "default"
    aliases: tuple[tuple[int, int], ...] = ()
    """(output, input) pairs that share a storage. Every other output is newly allocated."""
    mutates: tuple[int, ...] = ()
    """The inputs whose values it writes."""

    def arg(self, name: str, default: Any = None) -> Any:
        for key, value in self.args:
            if key == name:
                return value
        return default

    def tensor(self, name: str) -> TensorSpec | None:
        """The spec of the argument `name`, if that is a tensor."""
        value = self.arg(name)
        return self.inputs[value.index] if isinstance(value, Input) else None

    @property
    def new_outputs(self) -> tuple[TensorSpec, ...]:
        if not self.aliases:
            return self.outputs
        shared = dict(self.aliases)
        return tuple([spec for index, spec in enumerate(self.outputs) if index not in shared])

    @property
    def written(self) -> tuple[TensorSpec, ...]:
        """Its new outputs, and the inputs that it changes."""
        if not self.mutates:
            return self.new_outputs
        return (*self.new_outputs, *[self.inputs[index] for index in self.mutates])

    @property
    def output_bytes(self) -> int:
        """The device memory that it allocates for its results."""
        return sum([spec.span_bytes for spec in self.new_outputs if not spec.host])

    @cached_property
    def signature(self) -> str:
        """A digest of the whole call. It is the same in every process and keys the store."""
        return hashlib.blake2b(to_json(self).encode(), digest_size=12).hexdigest()

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Op) and hash(self) == hash(other) and self.signature == other.signature
        )

    def __hash__(self) -> int:
        return _quick_hash(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves the cached results behind. The hash among them holds for one process only."""
        return Op, (
            self.name,
            self.args,
            self.inputs,
            self.outputs,
            self.overload,
            self.aliases,
            self.mutates,
        )


def per_op(function: Callable[[Op], T]) -> Callable[[Op], T]:
    """Cache a function's result on the op, for as long as the op lives."""
    key = f"{function.__module__}.{function.__qualname__}"

    @wraps(function)
    def cached(op: Op) -> T:
        held = op.__dict__
        if key not in held:
            held[key] = function(op)
        return held[key]

    return cached


@per_op
def _quick_hash(op: Op) -> int:
    """It tells nearly all ops apart in a tenth of a signature's time. NaN is left out: no two hash alike."""
    numbers = [value for _, value in op.args if type(value) in (int, float) and value == value]
    return hash((op.name, op.inputs, op.outputs, *numbers))


def _encode(value: object) -> object:
    match value:
        case Input(index):
            return {"input": index}
        case Symbol(kind, name):
            return {"symbol": [kind, name]}
        case Op(name, args, inputs, outputs, overload, aliases, mutates):
            return {"op": [name, args, inputs, outputs, overload, aliases, mutates]}
    raise TypeError(f"{type(value).__name__} cannot be an op's argument")


to_json = json.JSONEncoder(separators=(",", ":"), default=_encode, check_circular=False).encode
"""Compact JSON for any structure that holds ops. Signatures hash it, so it must never change."""
