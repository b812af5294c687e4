"""From the trace of a transformers model to the kernels that an engine runs for it.

No architecture has code of its own. A matmul by a parameter is a linear layer, a module that takes a softmax
over pairs of tokens is attention, and the ops between those are fused. The flow of data from the residual
stream and back to it tells how each is split among GPUs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lcm.errors import LcmError
from lcm.graph import Graph, Node, Op
from lcm.graph.kinds import base_name, kind_of
from lcm.planning.serving.kernels import (
    AllReduce,
    Attention,
    Elementwise,
    Experts,
    Kernel,
    Linear,
    Sampler,
    Split,
    Traced,
)

_OPERANDS = {"aten.mm": (0, 1), "aten.addmm": (1, 2)}
_MIXES_TOKENS = ("matmul", "convolution", "attention", "rnn")
_NORMALISES = ("rsqrt", "native_layer_norm", "fused_rms_norm")
_STREAM = -1
"""Among a tensor's sources, which are otherwise the numbers of stages: the residual stream."""


class Trace(NamedTuple):
    """One prefill of `batch` prompts of `tokens`, and what the graph does not tell of the model."""

    graph: Graph
    batch: int
    tokens: int
    modules: Mapping[str, Any]
    formats: Mapping[str, str]
    """By the parameter's name."""
    caches: Mapping[int, Attention]
    """What each layer keeps, by its index. The number of query heads is not filled in."""
    stateful: frozenset[int]
    """The layers that keep a recurrent state."""
    vocabulary: int


@dataclass
class _Stage:
    """A kernel in the making. An elementwise one has its `nodes`, and gets its kernel last."""

    module: str
    kernel: Kernel | None = None
    sources: set[int] = field(default_factory=set)
    nodes: list[Node] = field(default_factory=list)
    input: int | None = None
    joins_stream: bool = False


class Dissection:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._graph = trace, trace.graph
        self._stages: list[_Stage] = []
        self._sources: dict[int, set[int]] = {}
        """For each storage that depends on the tokens: the nearest linear layers before it."""
        self._weights = {n: n for n, each in enumerate(self._graph.storages) if each.kind == "parameter"}
        self._exits: set[int] = set()
        self._routers: set[int] = set()
        self._top_k = 0
        self._seen: set[str] = set()
        self._attention = dict(self._attention_modules())
        self.untreated = self._untreated_modules()
        self.multiplied: set[str] = set()
        """The names of the parameters that the kernels stand for."""
        for node in self._graph.nodes:
            if node.written and not self._take(node):
                return
        raise LcmError(
            f"{self._graph.name} has no head that predicts the next token, so it cannot be served. "
            "For a model that is called once for each input, use `lcm predict`."
        )

    @property
    def cached_layers(self) -> set[int]:
        """The layers whose cache belongs to an `Attention` kernel."""
        return {self._layer(path) for path in self._attention}

    def kernels(self, decode: Graph | None) -> tuple[tuple[str, Kernel], ...]:
        """`decode` is the trace of one more token. Only untreated modules need it."""
        stages = self._stages
        rows = {n for n in self._exits if _STREAM not in stages[n].sources and self._is_linear(n)}
        rows = {n for n in rows if any(map(self._is_linear, stages[n].sources))}
        columns = {source for n in rows for source in stages[n].sources if self._is_linear(source)}
        columns -= {source for n in columns for source in stages[n].sources if self._feeds_latent(n, source)}
        columns -= {n for n in columns if self._is_indexer(_parent(stages[n].module))}
        readers = {storage: id(s) for s in stages for node in s.nodes for storage in node.inputs}
        traced = [_ops_by_module(graph, self.untreated) for graph in (self._graph, decode) if graph]

        found: list[tuple[str, Kernel]] = []
        alike: dict[tuple[Any, ...], Traced] = {}
        joined: dict[tuple[Any, ...], int] = {}
        partial, summed = 0, {None}
        for number, stage in enumerate(stages):
            kernel = stage.kernel
            if partial and stage.joins_stream:
                found.append((stage.module, AllReduce(partial)))
                partial = 0
            if kernel is None:
                kernel = self._elementwise(stage, readers, columns)
                if kernel.is_split and (owner := self._normalises_all_heads(stage)) not in summed:
                    summed.add(owner)
                    found.append((stage.module, AllReduce(2)))
                partial = kernel.written if stage.nodes[0].name == "aten.embedding" and not found else partial
            elif isinstance(kernel, Linear) and kernel.role != "head":
                split: Split = "rows" if number in rows else "columns" if number in columns else "none"
                kernel = replace(
                    kernel, split=split, role="router" if number in self._routers else kernel.role
                )
                partial = kernel.columns if split == "rows" else partial
                key = (stage.input, _parent(stage.module), kernel.format, kernel.role, split)
                if (at := joined.setdefault(key, len(found))) < len(found):
                    first = found[at][1]
                    assert isinstance(first, Linear)
                    found[at] = key[1], replace(first, columns=first.columns + kernel.columns)
                    continue
            elif isinstance(kernel, Experts):
                partial = kernel.hidden
            elif isinstance(kernel, Traced):
                fields = kernel.kind, *(tuple(each[stage.module]) for each in traced)
                kernel = alike.setdefault(fields, Traced(*fields))
            elif isinstance(kernel, Attention):
                kernel = self._with_kv_columns(found, stage.module, kernel)
            found.append((stage.module, kernel))
        return (*_fused(found), ("sampler", Sampler(self._trace.vocabulary)))

    def _take(self, node: Node) -> bool:
        """Add the node to a stage. It returns False at the head, after which an engine goes its own way."""
        sources = set().union(*(self._sources.get(storage, ()) for storage in node.inputs))
        if node.name == "aten.embedding":
            sources.add(_STREAM)
        if not sources:  # It makes a mask or the positions, which an engine has ready, or it casts a weight.
            if node.inputs and node.inputs[0] in self._weights:
                self._weights.update(dict.fromkeys(node.outputs, self._weights[node.inputs[0]]))
            return True
        joins_stream, module = _STREAM in sources, node.module
        if (weight := self._weight(node)) is not None:
            linear = self._linear(node, weight)
            self._stages.append(_Stage(module, linear, sources, input=node.inputs[_OPERANDS[node.name][0]]))
            self._sources[node.outputs[0]] = {len(self._stages) - 1}
            return linear.role != "head"
        if holds_experts(module, self._trace.modules.get(module)):
            self._stages.append(_Stage(module, self._experts(node), sources))
            self._sources[node.outputs[0]] = {len(self._stages) - 1}
            return True
        if joins_stream:
            self._exits |= sources - {_STREAM}
        self._sources.update(dict.fromkeys(node.written, {_STREAM} if joins_stream else sources))
        if module in self._attention:
            self._attend(node)
        elif (owner := self._untreated_owner(module)) is not None:
            self._once(owner, Traced(type(self._trace.modules[owner]).__name__, (), ()))
        else:
            self._fuse(node, sources)
        return True

    def _once(self, module: str, *kernels: Kernel) -> None:
        if module not in self._seen:
            self._seen.add(module)
            self._stages += [_Stage(module, kernel) for kernel in kernels]

    def _attend(self, node: Node) -> None:
        """An engine has one kernel for the positions and one for the rest."""
        attention = self._attention[node.module]
        if attention.is_indexer or self._query_heads(node):
            width = (attention.heads + attention.kv_heads) * attention.key_size
            config = getattr(self._trace.modules[node.module], "config", None)
            rotates = bool(getattr(config, "rope_parameters", None) or getattr(config, "rotary_dim", None))
            rotation = [Elementwise(width, width, is_split=not attention.is_indexer)] * rotates
            self._once(node.module, *rotation, attention)

    def _fuse(self, node: Node, sources: set[int]) -> None:
        if base_name(node.name) == "topk":
            self._top_k = node.op.outputs[0].shape[-1]
            self._routers |= {n for n in sources if self._is_linear(n)}
        last = self._stages[-1] if self._stages else None
        if last is None or last.kernel or last.nodes[-1].name == "aten.embedding" or self._norms_again(node):
            self._stages.append(last := _Stage(node.module))
        last.nodes.append(node)
        last.sources |= sources
        last.joins_stream |= _STREAM in sources and node.name != "aten.embedding"

    def _norms_again(self, node: Node) -> bool:
        nodes = self._stages[-1].nodes
        return node.module != nodes[-1].module and "Norm" in self._kind(node.module) and _normalises(nodes)

    def _kind(self, path: str) -> str:
        return type(self._trace.modules.get(path)).__name__

    def _elementwise(self, stage: _Stage, readers: Mapping[int, int], columns: set[int]) -> Elementwise:
        read: dict[int, int] = {}
        made: dict[int, int] = {}
        for node in stage.nodes:
            for storage, spec in zip(node.inputs, node.op.inputs, strict=True):
                if storage in self._sources and storage not in made:
                    read[storage] = max(read.get(storage, 0), spec.numel)
            made.update((s, spec.numel) for s, spec in zip(node.outputs, node.op.outputs, strict=False))
        # What the stage itself reads last is a temporary.
        written = sum(count for storage, count in made.items() if readers.get(storage) != id(stage))
        tokens = self._trace.batch * self._trace.tokens
        counts = (max(round(count / tokens), 1) for count in (sum(read.values()) or written, written))
        return Elementwise(next(counts), next(counts), _normalises(stage.nodes), stage.sources <= columns)

    def _normalises_all_heads(self, stage: _Stage) -> str | None:
        """The attention module whose queries or keys it normalises as a whole, which takes an all-reduce."""
        attention = self._attention.get(owner := _parent(stage.module))
        rows = [n.op.inputs[0].shape[-1] for n in stage.nodes if kind_of(n.op) in ("reduction", "norm")]
        return (
            owner
            if attention and not attention.latent and max(rows, default=0) > attention.key_size
            else None
        )

    def _weight(self, node: Node) -> int | None:
        if node.name not in _OPERANDS:
            return None
        return self._weights.get(node.inputs[_OPERANDS[node.name][1]])

    def _is_linear(self, number: int) -> bool:
        return number != _STREAM and isinstance(self._stages[number].kernel, Linear)

    def _feeds_latent(self, number: int, source: int) -> bool:
        """Whether `source` makes the latent that every GPU needs whole, and `number` expands it."""
        attention = self._attention.get(_parent(self._stages[number].module))
        return bool(attention and attention.latent) and source != _STREAM

    def _linear(self, node: Node, weight: int) -> Linear:
        name = self._graph.storages[weight].name
        inner, columns = node.op.inputs[_OPERANDS[node.name][1]].shape
        format = self._trace.formats.get(name, "bf16")
        if columns == self._trace.vocabulary and not any(map(str.isdigit, node.module.split("."))):
            tied = any(n.name == "aten.embedding" and weight in n.inputs for n in self._graph.nodes)
            self.multiplied.update(() if tied else [name])
            return Linear(inner, columns, format, "head", "columns", tied=tied)
        tied, parent = name in self.multiplied, _parent(node.module)
        self.multiplied.add(name)
        mixes = parent in self._attention or parent in self.untreated
        return Linear(
            inner, columns, format, "router" if columns == 1 else "attention" if mixes else "mlp", tied=tied
        )

    def _experts(self, node: Node) -> Experts:
        matrices = dict(expert_matrices(node.module, self._trace.modules[node.module]))
        sizes = [matrix.numel() for matrix in matrices.values()]
        count, hidden = len(next(iter(matrices.values()))), node.op.outputs[0].shape[-1]
        if not self._top_k:
            raise LcmError(f"lcm found no router for the experts in {node.module}, so it cannot serve them.")
        self.multiplied.update(matrices)
        format = self._trace.formats.get(next(iter(matrices)), "bf16")
        return Experts(
            count, self._top_k, hidden, min(sizes) // count // hidden, sum(sizes) > 2 * min(sizes), format
        )

    def _with_kv_columns(
        self, found: list[tuple[str, Kernel]], module: str, attention: Attention
    ) -> Attention:
        """Tell the projection before `attention` which of its columns are keys and values."""
        if attention.latent or attention.is_indexer or attention.shares_cache:
            return attention
        for at in range(len(found) - 1, -1, -1):
            path, linear = found[at]
            if isinstance(linear, Linear) and linear.split == "columns" and path.startswith(module):
                width = attention.kv_heads * (attention.key_size + attention.value_size)
                found[at] = (
                    path,
                    replace(linear, kv_heads=attention.kv_heads, kv_columns=min(width, linear.columns)),
                )
                break
        return attention

    def _query_heads(self, node: Node) -> int:
        """Their number if the node is the heart of an attention, and otherwise 0."""
        kind, (batch, tokens) = kind_of(node.op), self._trace[1:3]
        if kind not in ("attention", "softmax") or len(shape := node.op.inputs[0].shape) < 3:
            return 0
        keys = node.op.inputs[1].shape[-2] if kind == "attention" else shape[-1]
        heads = math.prod(shape[:-1]) // (batch * tokens)
        # A sink is one more key. A softmax without heads is a router's.
        return heads if shape[-2] == tokens and keys in (tokens, tokens + 1) and len(shape) + heads > 4 else 0

    def _layer(self, path: str) -> int:
        numbers = [int(part) for part in path.split(".") if part.isdigit()]
        index = getattr(self._trace.modules.get(path), "layer_idx", None)
        return index if isinstance(index, int) else numbers[0] if numbers else -1

    def _is_indexer(self, path: str) -> bool:
        return hasattr(self._trace.modules.get(path), "index_topk") and "Indexer" in self._kind(path)

    def _attention_modules(self) -> Iterator[tuple[str, Attention]]:
        modules, caches = self._trace.modules, self._trace.caches
        indexers = [path for path in modules if self._is_indexer(path)]
        for node in self._graph.nodes:
            if not (heads := self._query_heads(node)):
                continue
            module, layer = modules[node.module], self._layer(node.module)
            if kept := caches.get(layer):
                attention = replace(kept, heads=heads)
            elif earlier := [caches[n] for n in sorted(caches) if n < layer]:
                slides = bool(getattr(module, "is_sliding", False))
                alike = [each for each in earlier if bool(each.window) == slides] or earlier
                attention = replace(alike[-1], heads=heads, shares_cache=True)
            else:
                continue
            if rank := getattr(module, "kv_lora_rank", None):
                rotary = getattr(module, "qk_rope_head_dim", 0)
                sizes = module.qk_nope_head_dim + rotary, module.v_head_dim
                most_keys = modules[indexers[0]].index_topk if indexers else 0
                attention = Attention(heads, heads, *sizes, latent=rank + rotary, most_keys=most_keys)
            yield node.module, attention
            for path in indexers if attention.latent else ():
                if _parent(path) == node.module:
                    half = modules[path].head_dim // 2  # It has keys and no values.
                    yield path, Attention(modules[path].n_heads, 1, half, half, is_indexer=True)

    def _untreated_modules(self) -> set[str]:
        """Those that mix tokens in another way than attention does."""
        tokenwise = set[int]()
        found = set[str]()
        for node in self._graph.nodes:
            if node.name != "aten.embedding" and tokenwise.isdisjoint(node.inputs):
                continue
            tokenwise.update(node.outputs)
            kind, module = kind_of(node.op), node.module
            is_linear = node.name in _OPERANDS and node.inputs[_OPERANDS[node.name][1]] not in tokenwise
            if kind in _MIXES_TOKENS and not is_linear and module not in self._attention:
                found.add(_parent(module) if "Conv" in self._kind(module)[:4] else module)
        return {path for path in found if not any(path.startswith(f"{other}.") for other in found)}

    def _untreated_owner(self, path: str) -> str | None:
        return _owner(path, self.untreated)


def expert_matrices(path: str, module: Any) -> Iterator[tuple[str, Any]]:
    if module is not None and "expert" in f"{path}{type(module).__name__}".lower():
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() == 3 and min(weight.shape[1:]) > 1:
                yield f"{path}.{name}", weight


def holds_experts(path: str, module: Any) -> bool:
    return len(list(expert_matrices(path, module))) >= 2


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _owner(path: str, modules: set[str]) -> str | None:
    while path and path not in modules:
        path = _parent(path)
    return path or None


def _normalises(nodes: list[Node]) -> bool:
    return any(base_name(node.name) in _NORMALISES or node.op.arg("exponent") == -0.5 for node in nodes)


def _ops_by_module(graph: Graph, modules: set[str]) -> Mapping[str, list[Op]]:
    """The kernels of each of these modules, but for its linear layers."""
    ops = defaultdict(list)
    for node in graph.nodes:
        if (owner := _owner(node.module, modules)) and kind_of(node.op) not in ("view", "sync"):
            weight = node.inputs[_OPERANDS[node.name][1]] if node.name in _OPERANDS else None
            if weight is None or graph.storages[weight].kind != "parameter":
                ops[owner].append(node.op)
    return ops


def _fused(found: list[tuple[str, Kernel]]) -> list[tuple[str, Kernel]]:
    """Join what came to lie together once linear layers were joined, and leave routing to the experts."""
    kept: list[tuple[str, Kernel]] = []
    for module, kernel in found:
        last = kept[-1][1] if kept else None
        if isinstance(kernel, Elementwise) and isinstance(last, Linear) and last.role == "router":
            if not kernel.is_norm:
                continue
        elif isinstance(kernel, Elementwise) and isinstance(last, Elementwise):
            if last.is_split and kernel.is_split and not (last.is_norm or kernel.is_norm):
                kept[-1] = _parent(kept[-1][0]), replace(kernel, read=last.read + kernel.read - last.written)
                continue
        kept.append((module, kernel))
    return kept
