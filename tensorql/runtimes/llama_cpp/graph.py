"""ggml's graph becomes steps of the size of a torch model's.

A norm with its gain and bias is one step, and so is a product with its bias, or a whole mixture of experts.
Views and copies are none. Attention is opened, fused or not.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field
from typing import Any

from tensorql.core.boxes import Shape
from tensorql.core.records import dataclass
from tensorql.trace.precision import EXACT, INT8, TF32, Precision, precision_named

TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32"}
_MOVES = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "DUP", "SET_ROWS"})
_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
_AFFINE = ("MUL", "ADD", "ADD_ID")
_AS_FLOAT16 = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK", "ROPE")
"""ggml looks GELU up in a table of float16. A rotary angle of thousands of radians is no finer in float32."""
_SUMMING = 4
"""Flash attention may sum its values in the cache's type, and is then this many times as noisy."""
_COPY_NAME = re.compile(r"[^#]+#(.*)#[0-9]+")
"""The scheduler names the copy of a tensor that it makes for another backend so."""


@dataclass(eq=False)
class Node:
    number: int
    name: str
    op: str
    type: str
    shape: Shape
    strides: Shape
    """Strides are in bytes. Both they and the shape are in numpy's order, which is ggml's reversed."""
    nbytes: int
    sources: Sequence[Node | None]
    viewed: Node | None
    parameters: Sequence[float]
    buffer: str

    def source(self, at: int) -> Node:
        found = self.sources[at]
        assert found is not None
        return found


@dataclass(frozen=True)
class Attention:
    key: Node
    mask: Node | None
    scale: float


@dataclass(eq=False)
class Step:
    name: str
    tensor: Node
    ops: list[str]
    inputs: list[Step]
    weights: list[str] = field(default_factory=list)
    precision: Precision = EXACT
    noise: Precision | None = None
    """`noise` is coarser arithmetic that some kernels use for it."""
    role: str | None = None
    """`role` is the part of attention or of a choice that it is, as in `query`."""
    before: Node | None = None
    """The step is read before this node runs. Without one, it is read once its own has."""
    axes: tuple[int, ...] = (0, 1, 2, 3)
    """`axes` puts the tensor in the form that the step has."""
    factor: float = 1.0
    """The tensor is the step's value times `factor`."""
    attention: Attention | None = None
    """The query has `attention`, since the mask's memory may be reused by the time of the result."""


def nodes_of(described: Sequence[Mapping[str, Any]]) -> list[Node]:
    nodes: list[Node] = []
    for number, facts in enumerate(described):
        sources = [None if at is None else nodes[at] for at in facts["sources"]]
        viewed = None if facts["viewed"] is None else nodes[facts["viewed"]]
        nodes.append(Node(number, **{**facts, "sources": sources, "viewed": viewed}))
    return nodes


def steps_of(nodes: Sequence[Node], weight_names: Collection[str]) -> list[Step]:
    return _Builder(nodes, weight_names).steps()


class _Builder:
    def __init__(self, nodes: Sequence[Node], weight_names: Collection[str]) -> None:
        self._nodes = nodes
        self._weight_names = weight_names
        self._steps: list[Step] = []
        self._held: dict[Node, list[Step]] = {}
        """This has the steps whose values each node holds or hands on."""
        self._weights: dict[Node, list[Node]] = {}
        """This has the weights that each constant node is made of."""
        self._by_name: dict[str, Node] = {}
        self._users: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            for source in filter(None, node.sources):
                self._users[source].append(node)
        self._choices = {node.sources[2] for node in nodes if node.op == "MUL_MAT_ID"}
        self._experts: Step | None = None
        self._scores: tuple[Step, Node] | None = None

    def steps(self) -> list[Step]:
        for node in self._nodes:
            self._add(node)
            self._by_name[node.name] = node
        counts: Counter[str] = Counter()
        for step in self._steps:
            base = step.name
            step.name += f"@{counts[base]}" if counts[base] else ""
            step.name += f":{step.role}" if step.role else ""
            counts[base] += not step.role
        return sorted(
            self._steps, key=lambda step: (step.before or step.tensor).number - bool(step.before) / 2
        )

    def _add(self, node: Node) -> None:
        sources = [source for source in node.sources if source]
        if node.op == "NONE":
            self._add_leaf(node)
        elif sources and all(source in self._weights for source in sources):
            self._weights[node] = self._weights_in(sources)
        elif node in self._choices:
            self._add_choice(node)
        elif _only_moves(node) or node.type not in TYPES or node.type == "i32" or 0 in node.shape:
            self._held[node] = self._inputs(sources[:1] if node.op == "CPY" else sources)
            if node.op in ("CPY", "SET_ROWS") and node.viewed and node.viewed.op == "NONE":
                self._held[node.viewed] = self._held[node]  # It has filled a cache.
        elif node.op == "FLASH_ATTN_EXT":
            self._add_fused_attention(node)
        elif node.op == "MUL_MAT" and not self._weights_in(sources) and self._add_product_of_attention(node):
            pass
        elif earlier := self._continued(node):
            self._extend(earlier, node)
        else:
            self._start(node)

    def _add_leaf(self, node: Node) -> None:
        copied = _COPY_NAME.fullmatch(node.name)
        original = self._by_name.get(copied[1]) if copied else None
        node.name = copied[1] if copied else node.name
        if node.name in self._weight_names:
            self._weights[node] = [node]
        elif original:
            self._held[node] = self._held.get(original, [])

    def _inputs(self, sources: Iterable[Node | None]) -> list[Step]:
        return list(
            dict.fromkeys(step for source in sources if source for step in self._held.get(source, ()))
        )

    def _weights_in(self, sources: Iterable[Node | None]) -> list[Node]:
        return [weight for source in sources if source for weight in self._weights.get(source, ())]

    def _start(self, node: Node) -> None:
        step = Step(node.name, node, [], [])
        if node.op == "MUL_MAT_ID":
            self._experts = step
        self._steps.append(step)
        self._extend(step, node)

    def _extend(self, step: Step, node: Node) -> None:
        weights = self._weights_in(node.sources)
        is_unnamed = not node.name or re.fullmatch("node_[0-9]+", node.name)
        step.name = step.name if is_unnamed and step.ops else node.name or node.op.lower()
        step.tensor = node
        step.ops = list(dict.fromkeys([*step.ops, node.op]))
        step.inputs = [
            each for each in dict.fromkeys([*step.inputs, *self._inputs(node.sources)]) if each is not step
        ]
        # A weight that is only added to a sum, such as the embedding of a token type, makes no module of it.
        step.weights += [weight.name for weight in weights if node.op != "ADD" or step.ops != ["ADD"]]
        step.precision = max(step.precision, _precision(node))
        if node.op in _PRODUCTS and node.source(0).type not in TYPES:
            step.noise = INT8
        self._held[node] = [step]

    def _continued(self, node: Node) -> Step | None:
        """Return the step that this node is a further part of."""
        inputs = self._inputs(node.sources)
        experts = self._experts
        if experts and self._is_of_experts(node, experts, inputs):
            return experts
        weights = self._weights_in(node.sources)
        if node.op not in _AFFINE or not weights or len(inputs) != 1:
            return None
        (earlier,) = inputs
        is_only_user = self._users[earlier.tensor] == [node]
        stems = {name.rpartition(".")[0] for name in (*earlier.weights, weights[0].name)}
        is_affine = len(stems) == 1 if earlier.weights else earlier.tensor.op.endswith("NORM")
        return earlier if is_only_user and is_affine else None

    def _is_of_experts(self, node: Node, experts: Step, inputs: list[Step]) -> bool:
        """The experts go on until what they give has been weighted and summed."""
        if node.op == "MUL_MAT_ID":
            return self._inputs([node.source(2)])[0] in experts.inputs
        if experts not in inputs:
            return False
        has_slots = node.shape[:-1] == experts.tensor.shape[:-1] and experts.tensor.shape[1] > 1
        is_sum = node.op == "ADD" and inputs == [experts]
        return is_sum or has_slots

    def _add_choice(self, ids: Node) -> None:
        choice = Step(ids.name, ids, [(ids.viewed or ids).op], self._inputs(ids.sources), role="choice")
        self._steps.append(choice)
        self._held[ids] = [choice]

    def _enters(self, role: str, tensor: Node, node: Node, **form: Any) -> Step:
        step = Step(node.name, tensor, [node.op], self._inputs([tensor]), role=role, before=node, **form)
        self._steps.append(step)
        return step

    def _query(self, tensor: Node, node: Node) -> Step:
        """Some graphs scale the query where torch scales the scores."""
        inputs = self._inputs([tensor])
        is_scaled = len(inputs) == 1 and inputs[0].ops == ["SCALE"] and inputs[0].tensor.parameters[0]
        return self._enters(
            "query", tensor, node, factor=inputs[0].tensor.parameters[0] if is_scaled else 1.0
        )

    def _add_fused_attention(self, node: Node) -> None:
        query = self._query(node.source(0), node)
        entering = [
            query,
            self._enters("key", node.source(1), node),
            self._enters("value", node.source(2), node),
        ]
        attention = Attention(node.source(1), node.sources[3], query.factor * node.parameters[0])
        self._leaves(node, entering, attention, (0, 2, 1, 3))

    def _add_product_of_attention(self, node: Node) -> bool:
        """Without flash attention, one product gives the scores, and another follows their softmax."""
        weights = node.source(1)
        if weights.op == "SOFT_MAX" and self._scores:
            query, product = self._scores
            self._scores = None
            value = self._enters("value", node.source(0), node, axes=(0, 1, 3, 2))
            scale = query.factor * weights.parameters[0]
            attention = Attention(product.source(0), weights.sources[1], scale)
            self._leaves(node, [*self._inputs([weights]), value], attention, (0, 1, 2, 3))
            return True
        if not self._leads_to_softmax(node):
            return False
        query = self._query(node.source(1), node)
        self._held[node] = [query, self._enters("key", node.source(0), node)]
        self._scores = query, node
        return True

    def _leads_to_softmax(self, node: Node) -> bool:
        while len(users := self._users[node]) == 1 and users[0].shape == node.shape:
            if (node := users[0]).op == "SOFT_MAX":
                return True
        return False

    def _leaves(self, node: Node, inputs: list[Step], attention: Attention, axes: tuple[int, ...]) -> None:
        inputs[0].attention = attention
        precision = max(precision_named(TYPES.get(attention.key.type, "int8")), _precision(node))
        result = Step(node.name, node, [node.op], inputs, precision=precision, role="attention", axes=axes)
        result.noise = Precision(_SUMMING * precision.epsilon, precision.name)
        merged = Step(node.name, node, [node.op], [result], axes=(axes[0], axes[2], axes[1], axes[3]))
        self._steps += [result, merged]
        self._held[node] = [merged]


def _only_moves(node: Node) -> bool:
    """The last layer picks the rows whose results are wanted, and here those are all."""
    picks_all = node.op == "GET_ROWS" and node.shape == node.source(0).shape and node.source(1).op == "NONE"
    return node.op in _MOVES or (picks_all and node.source(0).op != "NONE")


def _precision(node: Node) -> Precision:
    """A product rounds its activations to the type of its weights. A GPU takes float32 products in TF32."""
    if node.op in _AS_FLOAT16:
        return precision_named("float16")
    if node.op not in _PRODUCTS:
        return EXACT
    stored = TYPES.get(node.source(0).type, "float32")
    if stored != "float32":
        return precision_named(stored)
    return EXACT if node.buffer.startswith("CPU") else TF32
