"""Sparse tensors in a trace.

A sparse tensor is a real one without elements, which carries stand-ins for its indices and values. Work on
it becomes a node named "sparse.…", so its memory is counted and its time is flagged.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lcm.graph import StorageKind, TensorSpec
from lcm.tracing import internals, layouts, shapes
from lcm.tracing.layouts import DTYPE_NAMES, DTYPES
from lcm.tracing.schema import Schema
from lcm.tracing.shapes import map_leaves

if TYPE_CHECKING:
    from lcm.tracing.recorder import Recorder

_PARTS = {
    "values": -1,
    "indices": 0,
    "crow_indices": 0,
    "col_indices": 1,
    "ccol_indices": 0,
    "row_indices": 1,
}
_QUESTIONS = frozenset({"sparse_dim", "dense_dim", "is_coalesced", "coalesced", "dimi", "dimv"})
_SAME_PARTS = frozenset({"t", "transpose", "detach", "alias", "permute", "unsqueeze"})
_DENSE_RESULTS = frozenset({"to_dense", "sum", "sparse_sum"})
_DENSE_TWINS = {"sparse_addmm": "addmm", "sparse_sparse_matmul": "mm", "sparse_sum": "sum"}


class SparseTensor(Exception):
    """A sparse tensor is among the arguments."""


def stand_in(recorder: "Recorder", real: Tensor, kind: StorageKind, name: str) -> Tensor:
    with internals.real_tensors():
        parts = [recorder.real_tensors.stand_in(part, kind, name) for part in internals.sparse_parts(real)]
    return _hollow(real.shape, real.dtype, real.layout, parts)


def dispatch(recorder: "Recorder", schema: Schema, args: Any, kwargs: Any) -> Any:
    name = schema.name.removeprefix("aten.").strip("_").lower()
    arguments = schema.bind(args, kwargs)
    given: list[Tensor] = []
    map_leaves(given.append, Tensor, list(arguments.values()))
    parts = [_parts(recorder, tensor) for tensor in given]
    sparse = [own for tensor, own in zip(given, parts, strict=True) if tensor.layout != torch.strided]
    if name in _PARTS:
        return parts[0][_PARTS[name]].detach()
    if name == "nnz":
        return parts[0][-1].shape[0]
    if name in _QUESTIONS or not given:
        with internals.real_tensors():
            return schema.func(*args, **kwargs)
    if not sparse and "size" in arguments:  # a constructor
        return _hollow(
            arguments["size"],
            given[-1].dtype,
            arguments["layout"] or torch.sparse_coo,
            [own[0] for own in parts],
        )

    result = _dense_result(name, schema, arguments, given[0])
    dtype, inputs = DTYPES[result.dtype], [part for own in parts for part in own]
    if name in _SAME_PARTS:
        return _hollow(result.shape, dtype, given[0].layout, parts[0])
    if schema.in_place:
        recorder.record_opaque(f"sparse.{name}", inputs, [], written=[len(parts[0]) - 1])
        return given[0]
    operands = sum(tensor.dim() > 0 for tensor in given)
    if sparse and (name in _DENSE_RESULTS or (len(sparse) < operands and name not in ("mul", "sparse_mask"))):
        return recorder.record_opaque(f"sparse.{name}", inputs, [result])[0]
    if sparse:
        layout = next(tensor.layout for tensor in given if tensor.layout != torch.strided)
        *indices, values = (layouts.like(part.spec) for part in max(sparse, key=lambda own: own[-1].numel()))
        specs = [*indices, values._replace(dtype=result.dtype)]
    else:
        count, layout = recorder.data_dependent.count_selected(inputs[0]), torch.sparse_coo
        specs = [
            layouts.contiguous((len(result.shape), count), "int64"),
            layouts.contiguous((count,), result.dtype),
        ]
    return _hollow(result.shape, dtype, layout, recorder.record_opaque(f"sparse.{name}", inputs, specs))


def _parts(recorder: "Recorder", tensor: Any) -> list[Any]:
    if tensor.layout == torch.strided:
        return [recorder.traced(tensor)]
    return list(getattr(tensor, "parts", None) or stand_in(recorder, tensor, "buffer", "").parts)  # type: ignore[attr-defined]


def _dense_result(name: str, schema: Schema, arguments: dict[str, Any], first: Tensor) -> TensorSpec:
    """What the op's dense twin returns; without one, a tensor like the first."""

    def dense(tensor: Tensor) -> TensorSpec:
        return layouts.contiguous(tensor.shape, DTYPE_NAMES[tensor.dtype])

    specs = {key: map_leaves(dense, Tensor, value) for key, value in arguments.items()}
    specs |= {"layout": None} if "layout" in specs else {}
    if twin := _DENSE_TWINS.get(name):
        operands = [spec for spec in specs.values() if isinstance(spec, TensorSpec)]
        return shapes.RULES[twin](*operands, *([specs["dim"]] if "dim" in specs else []))
    try:
        return shapes.infer(schema, specs, False)
    except (NotImplementedError, RuntimeError):
        if "sparse" not in name and name not in ("coalesce", "to_dense"):
            raise
        return dense(first)


def _hollow(shape: Any, dtype: torch.dtype, layout: torch.layout, parts: list[Any]) -> Tensor:
    with internals.real_tensors():
        dense_rank = parts[-1].dim() - 1 if layout == torch.sparse_coo else 0
        tensor: Any = torch.empty(shape, dtype=dtype, layout=torch.sparse_coo, device="cpu")
        tensor.sparse_resize_and_clear_(shape, len(shape) - dense_rank, dense_rank)
        if layout in (torch.sparse_csr, torch.sparse_csc):
            tensor = tensor.to_sparse(layout=layout)
    tensor.parts = parts
    return tensor
