"""What an ONNX graph says about its quantised weights becomes plain values, which `dequantize` reads."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.formats.onnx.graph import Edge, Node, Stored
from tensorql.formats.onnx.operators import KNOWN_DOMAINS, QUANTIZE, Codes, Operator, operator_of
from tensorql.quantization.onnx_names import original_of

_Description = dict[str, PlainValue]

_SUFFIX = "_quantized"
# These hand on the elements of their first input, so codes may be decoded after them.
_MOVES = frozenset(
    {"Gather", "GatherElements", "Slice", "Split", "Pad", "Transpose", "Reshape"}
    | {"Squeeze", "Unsqueeze", "Flatten", "Cast"}
)
_SEE_NO_VALUES = ("Shape", "Size")


@dataclass(frozen=True)
class _Use:
    node: Node
    slot: int
    moved: bool
    """`moved` says whether the codes reach it in another arrangement."""


def descriptions(edges: Mapping[Stored, Edge]) -> dict[str, PlainValue]:
    """Return `quantization.NAME.KEY` for each tensor of codes.

    They do not depend on the order of the nodes.
    """
    names = {stored.name: stored for stored in edges}
    found = {}
    for stored, edge in edges.items():
        if description := _describe(stored, edge, names):
            found[stored.name] = description
    if found:
        for stored, edge in edges.items():
            if stored.name not in found and _is_only_renamed(stored, edge):
                found[stored.name] = {"scale": "", "unscaled": True}
    _settle_names(found, names)
    return {
        f"quantization.{name}.{key}": value for name, keys in found.items() for key, value in keys.items()
    }


def _is_only_renamed(stored: Stored, edge: Edge) -> bool:
    """Tell floats that ONNX Runtime only renamed: a Gemm's weight that it skips, or a bias beside float8
    codes.
    """
    dtype = stored.tensor.dtype
    if not dtype.inexact or dtype.bits <= 8:
        return False
    takers = {node.op for node, _ in edge.uses}
    if stored.name.endswith(_SUFFIX):
        return takers in ({"Cast"}, {"QGemm"})
    return original_of(stored.name).transposed and takers == {"MatMul"}


def _settle_names(found: Mapping[str, _Description], names: Collection[str]) -> None:
    """A weight that several nodes share may be there in several forms. The plainest gets its name."""
    taken = set(names)
    for name in sorted(found, key=lambda name: (len(name), name)):
        source = original_of(name).name
        if source != name and source in taken:
            found[name]["keeps_name"] = True
        taken.add(source)


def _describe(stored: Stored, edge: Edge, names: Mapping[str, Stored]) -> _Description | None:
    dtype = stored.tensor.dtype
    if dtype.kind != "int" and not (dtype.inexact and dtype.bits <= 8):
        return _describe_floats(stored, edge, names)
    return _describe_codes(stored, edge, names)


def _describe_floats(stored: Stored, edge: Edge, names: Mapping[str, Stored]) -> _Description | None:
    """Describe a weight that the graph quantises as it runs.

    The keys for that step start with `quantize_`.
    """
    if not edge.uses or any((node.op, slot) != ("QuantizeLinear", 0) for node, slot in edge.uses):
        return None
    readings = []
    for node, _ in edge.uses:
        quantizing = _operator_reading(stored, _Use(node, 0, moved=False), QUANTIZE, names) or {}
        if "problem" in quantizing:
            return quantizing
        keys = {f"quantize_{key}": value for key, value in quantizing.items()}
        for output in filter(None, node.outputs):
            decoding = _describe_codes(stored, output, names) or _refusal("no known node decodes it")
            readings.append(decoding | keys)
    return _agreed(readings) if readings else None


def _describe_codes(stored: Stored, edge: Edge, names: Mapping[str, Stored]) -> _Description | None:
    uses = sorted(_uses(edge), key=lambda use: (use.moved, use.node.op, use.node.name, use.slot))
    readings = [_reading(stored, use, names) for use in uses]
    if known := [reading for reading in readings if reading is not None]:
        return _agreed(known)
    if not stored.name.endswith(_SUFFIX) or _beside(stored.name, "scale") not in names:
        return None
    if direct := [use.node.op for use in uses if not use.moved]:
        return _refusal(f"the layout in which {direct[0]} takes it is not known")
    # No operator that is known applies the scale, so ONNX Runtime's names are all that ties it.
    return {role: _beside(stored.name, role) for role in ("scale", "zero_point")}


def _agreed(readings: list[_Description]) -> _Description:
    first, *others = readings
    if any(_arithmetic(other) != _arithmetic(first) for other in others):
        return _refusal("the nodes that take it decode it in different ways")
    return first


def _arithmetic(description: _Description) -> _Description:
    return {key: value for key, value in description.items() if key != "op"}


def _refusal(problem: str) -> _Description:
    """Describe codes that cannot be decoded. A description is recognised by having a scale."""
    return {"scale": "", "problem": problem}


def _uses(start: Edge) -> Iterator[_Use]:
    """Yield the nodes that compute with these values."""
    pending = [(start, False)]
    seen = {start}
    while pending:
        edge, moved = pending.pop()
        for node, slot in edge.uses:
            if slot == 0 and not node.domain and (node.op == "Identity" or node.op in _MOVES):
                outputs = [output for output in node.outputs if output and output not in seen]
                seen.update(outputs)
                pending += [(output, moved or node.op in _MOVES) for output in outputs]
            elif node.op not in _SEE_NO_VALUES:
                yield _Use(node, slot, moved)


def _reading(stored: Stored, use: _Use, names: Mapping[str, Stored]) -> _Description | None:
    """Return how one node decodes a tensor, if it takes it as codes."""
    operator = operator_of(use.node)
    return None if operator is None else _operator_reading(stored, use, operator, names)


def _operator_reading(
    stored: Stored, use: _Use, operator: Operator, names: Mapping[str, Stored]
) -> _Description | None:
    node = use.node
    if (codes := operator.codes.get(use.slot)) is None:
        return None
    if codes.scale is None and not stored.name.endswith(_SUFFIX):
        return None
    if problem := _not_understood(node, operator):
        return _refusal(problem)
    parts = _parts(node, codes)
    for role, edge in parts.items():
        if edge.stored is None and edge.producer is not None:
            return _refusal(f"its {role}, '{edge.name}', is computed by the graph")
    description: _Description = {"op": node.op, "scale": _beside(stored.name, "scale")}
    description |= {role: edge.stored.name if edge.stored else edge.name for role, edge in parts.items()}
    layout = _layout(node, operator, codes)
    if use.moved and layout.keys() - {"axis", "block_size"}:
        return _refusal(f"it is rearranged before {node.op} decodes it")
    scale = names.get(str(description["scale"]))
    if use.moved or (scale and scale.tensor.numel == 1):  # An axis then says nothing about the stored tensor.
        layout.pop("axis", None)
    if original_of(stored.name).weight_only_qdq:
        layout["transposed"] = _is_transposed_next(node)
    return description | layout


def _not_understood(node: Node, operator: Operator) -> str | None:
    if node.domain not in KNOWN_DOMAINS:
        return f"the layout of {node.op} in the domain '{node.domain}' is not known"
    if len(node.inputs) > operator.n_inputs:
        return f"its {node.op} has {len(node.inputs)} inputs, of which {operator.n_inputs} are known"
    for key, value in sorted(node.attributes.items()):
        is_readable = key in operator.layout and isinstance(value, int)
        if not is_readable and key not in operator.others:
            return f"the attribute '{key}' of its {node.op} is not understood"
    return None


def _parts(node: Node, codes: Codes) -> dict[str, Edge]:
    slots = {
        "scale": codes.scale,
        "zero_point": codes.zero_point,
        "g_idx": codes.g_idx,
        "input_scale": codes.input_scale,
    }
    return {role: _origin(edge) for role, slot in slots.items() if (edge := node.input(slot))}


def _origin(edge: Edge) -> Edge:
    """Follow Identity nodes back, since exporters store equal tensors once and hand them on that way."""
    seen = set()
    while edge not in seen and edge.producer and edge.producer.op == "Identity":
        seen.add(edge)
        edge = edge.producer.input(0) or edge
    return edge


def _layout(node: Node, operator: Operator, codes: Codes) -> _Description:
    layout: _Description = {} if codes.axis is None else {"axis": codes.axis}
    for key in operator.layout:
        if isinstance(value := node.attributes.get(key), int):
            layout[key] = value
    if node.op == "QGemm" and codes.input_scale is None and node.attributes.get("transB") and layout:
        layout["axis"] = 0
    if codes.input_scale is not None and isinstance(alpha := node.attributes.get("alpha"), float):
        layout["alpha"] = alpha
    return layout


def _is_transposed_next(node: Node) -> bool:
    takers = [taker for edge in node.outputs if edge for taker, _ in edge.uses]
    return bool(takers) and all(
        taker.op == "Transpose" and taker.attributes.get("perm", [1, 0]) == [1, 0] for taker in takers
    )


def _beside(name: str, role: str) -> str:
    return f"{name.removesuffix(_SUFFIX)}_{role}"
