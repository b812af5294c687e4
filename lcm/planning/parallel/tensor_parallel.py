"""Split a training step as Megatron-LM does, and keep one device's shard of it.

A *region* begins at linear layers that are split by their output features (columns), and ends at those that
are split by their input features (rows), whose partial results are all-reduced. Everything in between
works on a slice. The regions are found from the data flow, so no module needs a special name.
"""

import math
from dataclasses import dataclass, field, replace

from lcm.graph import Graph, Node, TensorSpec
from lcm.graph.collective import collective_op
from lcm.graph.kinds import base_name, kind_of

_OPERANDS = {"aten.mm": (0, 1), "aten.addmm": (1, 2)}
_SLICEWISE = frozenset({"view", "pointwise", "copy", "fill", "softmax", "attention", "matmul"})
_MAX_NARROWING = 32
"""A layer with far fewer outputs than inputs, such as a LoRA adapter or a router, is not worth splitting."""


@dataclass(eq=False)
class _Region:
    columns: dict[int, int] = field(default_factory=dict)
    """Each weight, and the activation that it multiplies."""
    parameters: set[int] = field(default_factory=set)
    features: set[int] = field(default_factory=set)
    heads: set[int] = field(default_factory=set)
    storages: list[int] = field(default_factory=list)
    has_rows: bool = False
    has_loss: bool = False

    def absorb(self, other: "_Region") -> None:
        self.columns |= other.columns
        self.parameters |= other.parameters
        self.features |= other.features
        self.heads |= other.heads
        self.storages += other.storages
        self.has_rows |= other.has_rows


class TensorParallel:
    """Finds the regions of one graph, and makes its shard for any degree."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._originals = _originals(graph)
        regions = [region for region in self._find_regions() if region.has_rows or region.has_loss]
        inner = [region for region in regions if region.has_rows]
        self._heads = {count for region in inner for count in region.heads}
        self.largest_degree = math.gcd(*self._heads, *(n for region in inner for n in region.features)) or 1
        """Every degree that the graph can be split by divides this one."""
        self._vocabularies = {n for region in regions if not region.has_rows for n in region.features}
        self._parameters = {parameter for region in regions for parameter in region.parameters}
        self._parameters.update(
            self._originals.get(node.inputs[0], node.inputs[0])
            for node in graph.nodes
            if node.name == "aten.embedding" and node.op.inputs[0].shape[0] in self._vocabularies
        )
        # Columns on one input, such as the query, key and value, add their input gradients and reduce once.
        firsts = {(region, source): w for region in regions for w, source in reversed(region.columns.items())}
        self._unreduced = {weight for region in regions for weight in region.columns} - set(firsts.values())

    @property
    def split_share(self) -> float:
        """The share of the parameters' bytes that is split over the devices."""
        storages = self._graph.storages
        whole = sum(storage.size_bytes for storage in storages if storage.kind == "parameter")
        return sum(storages[number].size_bytes for number in self._parameters) / max(whole, 1)

    def shard(self, degree: int) -> Graph:
        """One device's step, to cost but not to run. Its all-reduces have a group of one, and so cost 0."""
        graph = self._graph
        split = self._parameters | {copy for copy, w in self._originals.items() if w in self._parameters}
        weights = frozenset(split)
        operands = (operand for node in graph.nodes for operand in _operands(node))
        sizes = {spec.numel for storage, spec in operands if storage in weights and len(spec.shape) == 2}
        nodes: list[Node] = []
        first, last = [], []
        for node in graph.nodes:
            if node.phase == "optimizer":
                split.update(s for s, spec in _operands(node) if self._is_state(s, spec, sizes))
            dims, reduces = self._split_dims(node, split, weights)
            first.append(len(nodes))
            nodes.append(_sliced(node, dims, degree))
            outputs = zip(node.outputs, dims[len(node.inputs) :], strict=False)
            split.update(storage for storage, dim in outputs if dim is not None)
            if reduces:
                op = collective_op("all_reduce", (0,), node.op.outputs, reduction="sum")
                nodes.append(Node(op, node.outputs, node.outputs, node.module, node.phase))
            last.append(len(nodes) - 1)
        storages = [
            storage._replace(
                size_bytes=-(-storage.size_bytes // degree) if number in split else storage.size_bytes,
                allocated_at=None if storage.allocated_at is None else first[storage.allocated_at],
                freed_after=None if storage.freed_after is None else last[storage.freed_after],
            )
            for number, storage in enumerate(graph.storages)
        ]
        nodes = [node._replace(after=tuple(last[other] for other in node.after)) for node in nodes]
        return replace(graph, nodes=tuple(nodes), storages=tuple(storages))

    def _find_regions(self) -> list[_Region]:
        region_of: dict[int, _Region] = {}
        for node in self._graph.nodes:
            if node.phase not in ("forward", "loss") or not node.written:
                continue
            touched = list(dict.fromkeys(region_of[s] for s in node.inputs if s in region_of))
            weight = self._weight(node)
            if weight is not None and touched:
                touched[0].parameters.add(weight)
                touched[0].has_rows = True
                continue
            if weight is not None:
                touched = self._column(node, weight)
            elif not all(self._works_on_slices(node, region, region_of) for region in touched):
                for storage in (storage for region in touched for storage in region.storages):
                    region_of.pop(storage, None)
                continue
            if not touched:
                continue
            region, *others = touched
            for other in others:
                region.absorb(other)
                region_of.update(dict.fromkeys(other.storages, region))
            kind, shape = kind_of(node.op), node.op.inputs[0].shape
            if kind == "attention" or (kind == "softmax" and len(shape) == 4):
                region.heads.update(spec.shape[1] for spec in node.op.inputs[:2])
            if kind == "attention" or (node.name == "aten.bmm" and not region.heads):
                # Grouped keys may have been repeated by now, but their projection tells how many there are.
                region.heads.update(n // shape[-1] for n in region.features if n % shape[-1] == 0)
            region.has_loss |= base_name(node.name) == "log_softmax"
            if "nll_loss" not in node.name:
                region.storages += node.written
                region_of.update(dict.fromkeys(node.written, region))
        return list(dict.fromkeys(region_of.values()))

    def _weight(self, node: Node) -> int | None:
        """The parameter that a linear layer multiplies by."""
        if node.name not in _OPERANDS:
            return None
        left, right = (self._parameter(node.inputs[index]) for index in _OPERANDS[node.name])
        return right if left is None else None

    def _parameter(self, storage: int) -> int | None:
        original = self._originals.get(storage, storage)
        return original if self._graph.storages[original].kind == "parameter" else None

    def _column(self, node: Node, weight: int) -> list[_Region]:
        left, right = _OPERANDS[node.name]
        inputs, features = node.op.inputs[right].shape
        if features * _MAX_NARROWING < inputs:
            return []
        parameters = {p for p in map(self._parameter, node.inputs) if p is not None}
        source = self._originals.get(node.inputs[left], node.inputs[left])
        return [_Region({weight: source}, parameters, {features})]

    def _works_on_slices(self, node: Node, region: _Region, region_of: dict[int, _Region]) -> bool:
        """Whether `node` can run on a slice. A norm over split features cannot, nor can a residual add."""
        kind = kind_of(node.op)
        if kind in ("norm", "reduction"):
            return region.features.isdisjoint(node.op.inputs[0].shape[-1:])
        if kind == "pointwise" and region.features.intersection((result := node.op.outputs[0]).shape[-1:]):
            return not any(
                spec.shape == result.shape and 0 not in spec.strides and self._parameter(storage) is None
                for storage, spec in zip(node.inputs, node.op.inputs, strict=True)
                if storage not in region_of and len(spec.shape) < 4
            )
        return kind in _SLICEWISE or "nll_loss" in node.name

    def _is_state(self, storage: int, spec: TensorSpec, sizes: set[int]) -> bool:
        is_state = self._graph.storages[storage].kind == "optimizer_state"
        return is_state and len(spec.shape) == 2 and spec.numel in sizes

    def _split_dims(
        self, node: Node, split: set[int], weights: frozenset[int]
    ) -> tuple[list[int | None], bool]:
        """The split dimension of each input and output, and whether the result must be all-reduced."""
        op = node.op
        flags = [storage in split for storage in node.inputs]
        if node.name == "aten.embedding_dense_backward" and op.outputs[0].shape[0] in self._vocabularies:
            return [*[None] * len(flags), 0], False
        if not any(flags) or not node.written:
            return [], False
        if node.name == "aten.embedding":
            return [0], True
        if node.name in _OPERANDS:
            left, right = _OPERANDS[node.name]
            bias: list[int | None] = [-1 if flags[0] else None] if left else []
            if not flags[right]:
                return [*bias, 0, None, 0], False
            if not flags[left]:
                return [*bias, None, 1, 1], False
            if (weight := node.inputs[right]) in weights:
                return [*bias, 1, 0, None], self._originals.get(weight, weight) not in self._unreduced
        if node.phase == "optimizer" and len(op.outputs) > 1:  # A foreach op has one result for each tensor.
            flags += flags[: len(op.outputs)]
        flags += [True] * len(op.outputs)
        specs = op.inputs + op.outputs
        dims = [self._dim(node, spec) if flag else None for flag, spec in zip(flags, specs, strict=False)]
        return dims, False

    def _dim(self, node: Node, spec: TensorSpec) -> int | None:
        """Outside matmuls and attention only the bytes matter, so a likely dimension will do."""
        if spec.numel <= 2:
            return None
        if len(spec.shape) == 3 and kind_of(node.op) in ("matmul", "attention"):
            return 0 if kind_of(node.op) == "matmul" else 1
        if len(spec.shape) >= 4:
            return next((dim for dim, size in enumerate(spec.shape) if dim and size in self._heads), -1)
        return -1


def _originals(graph: Graph) -> dict[int, int]:
    """For each cast, such as autocast makes, the storage that it is a copy of."""
    originals: dict[int, int] = {}
    for node in graph.nodes:
        if node.name == "aten._to_copy":
            originals[node.outputs[0]] = originals.get(node.inputs[0], node.inputs[0])
    return originals


def _operands(node: Node) -> "zip[tuple[int, TensorSpec]]":
    return zip(node.inputs, node.op.inputs, strict=True)


def _sliced(node: Node, dims: list[int | None], degree: int) -> Node:
    if not dims:
        return node
    specs = [*node.op.inputs, *node.op.outputs]
    for index, dim in enumerate(dims):
        if dim is not None:
            specs[index] = _slice(specs[index], dim, degree)
    count = len(node.inputs)
    return node._replace(op=replace(node.op, inputs=tuple(specs[:count]), outputs=tuple(specs[count:])))


def _slice(spec: TensorSpec, dim: int, degree: int) -> TensorSpec:
    """One shard, as a dense tensor whose dimensions lie in the same order."""
    shape, strides, step = list(spec.shape), list(spec.strides), 1
    shape[dim] = -(-shape[dim] // degree)
    for index in sorted(range(len(shape)), key=lambda index: (spec.strides[index], -index)):
        if strides[index]:
            strides[index], step = step, step * shape[index]
    return spec._replace(shape=tuple(shape), strides=tuple(strides), offset=0)
