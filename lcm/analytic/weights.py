"""How many weights a graph has, and in which formats. A storage has only a size, so its ops tell the rest."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from lcm.analytic.work.formats import format_of
from lcm.cost.paths import folded
from lcm.graph import Graph, Op, TensorSpec
from lcm.graph.kinds import DEQUANTIZE, PACKED_MATMUL
from lcm.graph.op import ITEM_BYTES

_PLAIN = ("float64", "float32", "float16", "bfloat16")


class WeightCount(NamedTuple):
    by_format: dict[str, int]
    """By dtype or quantised format, the commonest first."""
    trained: int
    uncounted_bytes: int


def trained_storages(graph: Graph) -> set[int]:
    """The parameters that get a gradient."""
    names = {each.name.removesuffix(".grad") for each in graph.storages if each.kind == "gradient"}
    return {n for n, each in enumerate(graph.storages) if each.kind == "parameter" and each.name in names}


def count_weights(graph: Graph) -> WeightCount:
    parameters = {n: each for n, each in enumerate(graph.storages) if each.kind == "parameter"}
    found: dict[int, tuple[str, int]] = {}
    for node in graph.nodes:
        for number, spec in zip(node.inputs, node.op.inputs, strict=True):
            if number in parameters and number not in found:
                found[number] = _as_read(parameters[number].size_bytes, spec, node.op, graph.quantization)

    # A weight that no op reads, such as an idle expert's, is taken to be like its numbered siblings.
    siblings = {(folded(parameters[n].name), parameters[n].size_bytes): each for n, each in found.items()}
    dtypes = (spec.dtype for op in graph.nodes.ops for spec in (*op.inputs, *op.outputs))
    usual = next((each for each in chain(_summed(found), dtypes) if each in _PLAIN), "float32")
    uncounted_bytes = 0
    for number in parameters.keys() - found.keys():
        name, size_bytes = parameters[number].name, parameters[number].size_bytes
        if sibling := siblings.get((folded(name), size_bytes)):
            found[number] = sibling
        elif not graph.quantization or name.endswith("bias"):  # Quantised ops omit theirs.
            found[number] = usual, size_bytes // ITEM_BYTES[usual]
        else:
            uncounted_bytes += size_bytes
    trained = sum(found[number][1] for number in trained_storages(graph) & found.keys())
    return WeightCount(_summed(found), trained, uncounted_bytes)


def _summed(found: dict[int, tuple[str, int]]) -> dict[str, int]:
    counts = Counter[str]()
    for name, count in found.values():
        counts[name] += count
    return dict(counts.most_common())


def _as_read(size_bytes: int, spec: TensorSpec, op: Op, formats: tuple[str, ...]) -> tuple[str, int]:
    """The format and the number of the weights in a storage that `op` reads as `spec`."""
    if not formats or spec.dtype not in ("uint8", "int8"):
        return spec.dtype, size_bytes // spec.item_bytes
    bits = 8.0
    if op.name == DEQUANTIZE:
        bits = 8 * spec.numel / max(op.outputs[0].numel, 1)
    elif op.name == PACKED_MATMUL:
        bits = 8 * spec.shape[-1] / op.arg("inner")
    elif named := op.arg("format"):
        bits = format_of(named).bits
    name = min(formats, key=lambda each: abs(format_of(each).bits - bits))
    format = format_of(name)
    if format.group:
        return name, round(8 * size_bytes / (format.bits + format.zero_bits / format.group))
    # Each row has a scale, which the op's tensor leaves out. An op may also read only a few of the experts.
    return name, spec.numel if size_bytes / 2 < spec.numel <= size_bytes else size_bytes
