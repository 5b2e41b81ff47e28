"""ONNX Runtime runs one node at a time here, so that each value can be stored, replaced and freed."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tensorql.capture.names import ROOT, is_output, name_at, numbered
from tensorql.capture.recorder import Recorder, warn
from tensorql.core.dtypes import Array, dtype_of
from tensorql.core.errors import TensorQLError, os_errors, require, some_of
from tensorql.io.local_file import reading
from tensorql.io.location import locate
from tensorql.runtimes.arrays import as_numpy
from tensorql.trace.precision import INT8

onnx, onnxruntime = (require(module, "onnx", "running an ONNX model") for module in ("onnx", "onnxruntime"))

_FATAL_ONLY = 4
_BLOCKED_DOMAIN = "com.microsoft.nchwc"
_QUANTISES_ACTIVATIONS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
_WEIGHT_MOVES = frozenset({"Constant", "Identity", "Transpose", "Cast", "DequantizeLinear"})


class OnnxModel:
    def __init__(self, given: Any) -> None:
        """From a path, or a `ModelProto`."""
        if isinstance(given, onnx.ModelProto):
            self.model = given
            self._path = None
        else:
            self.model = _loaded(given)
            self._path = os.path.expanduser(given)
        graph = self.model.graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.inputs = {value.name: value for value in graph.input}
        self.required = [name for name in self.inputs if not self._is_weight(name)]
        self._nodes = [(node, list(dict.fromkeys(_names_read(node)))) for node in graph.node]
        self._sessions: dict[bytes, Any] = {}
        self._types: dict[str, str] = {}
        """`_types` has the type of each sequence and optional value, which an empty one does not show."""

    def feeds_of(self, inputs: Any) -> dict[str, Array]:
        """From a mapping by name, a tuple or list in the graph's order, or the only input."""
        if isinstance(inputs, Mapping):
            return self.feeds((), inputs)
        return self.feeds(inputs if isinstance(inputs, tuple | list) else [inputs], {})

    def feeds(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Array]:
        """Positional arguments go in the graph's order. Each gets the type that the graph declares."""
        takes = [f"the model takes {some_of(self.required, 12) or 'no input'}"]
        if len(args) > len(self.required):
            raise TensorQLError(f"{len(args)} inputs are too many for this ONNX model", hints=takes)
        given = dict(zip(self.required, args))
        for problem, names in (
            ("the ONNX model has no input named", [name for name in kwargs if name not in self.inputs]),
            ("two values were given for", [name for name in kwargs if name in given]),
            ("the ONNX model needs a value for", [n for n in self.required if n not in {**given, **kwargs}]),
        ):
            if names:
                raise TensorQLError(f"{problem} {some_of(names)}", hints=takes)
        given |= kwargs
        return {name: _as_declared(given[name], info) for name, info in self.inputs.items() if name in given}

    def record(
        self, recorder: Recorder, feeds: Mapping[str, Array], *, weights: bool = True
    ) -> dict[str, Any]:
        """Give the graph's outputs. Without `weights`, nodes that only hand on a constant get no row."""
        results = [value.name for value in self.model.graph.output]
        uses = Counter([*results, *(name for _, read in self._nodes for name in read)])
        values: dict[str, Any] = {}
        sources: dict[str, list[str]] = {}
        """The nearest rows that hold each value, or feed it."""
        counts: Counter[Any] = Counter()

        def recorded(name: str, value: Any, **columns: Any) -> tuple[Any, list[str]]:
            name = numbered(name, counts)
            return recorder.replayed(recorder.record(name, value, **columns), value), [name]

        for name, value in feeds.items():
            values[name], sources[name] = recorded(name_at("input", (name,)), value, kind="input", inputs=[])
        left_out = []
        blocked: set[str] = set()
        for node, read in self._nodes:
            inputs = list(dict.fromkeys(row for name in read for row in sources.get(name, ())))
            columns = {"op": node.op_type, "node": node.name or None, "inputs": inputs}
            columns["kind"] = "constant" if node.op_type == "Constant" else "output"
            if node.op_type in _QUANTISES_ACTIVATIONS and inputs:
                columns["precision"] = INT8.name
            is_step = weights or bool(inputs) or node.op_type not in _WEIGHT_MOVES
            for name, value in self._run(node, read, values).items():
                sources[name] = inputs
                if not isinstance(value, np.ndarray):
                    left_out.append(name)
                elif is_step:
                    label = name_at("node", (name,)) if is_output(name) else name
                    is_blocked = value.ndim == 4 and _gives_blocks(node, blocked)
                    blocked.update([name] if is_blocked else [])
                    plain = self._reordered("ReorderOutput", value) if is_blocked else value
                    taken, sources[name] = recorded(label, plain, slot=[*node.output].index(name), **columns)
                    if taken is not plain:
                        value = self._reordered("ReorderInput", taken) if is_blocked else taken
                values[name] = value
            uses.subtract(read)
            for name in (*read, *node.output):
                if not uses[name]:
                    values.pop(name, None)
        returned = {name: values[name] if name in values else self._weight(name) for name in results}
        for name, value in returned.items():
            if isinstance(value, np.ndarray):
                label = name if name == ROOT else name_at(ROOT, (name,))
                returned[name], _ = recorded(label, value, kind="output", inputs=sources.get(name, []))
        if left_out:
            warn(f"left out, since they are not tensors: {some_of(left_out)}")
        return returned

    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Run one session with ONNX Runtime's own defaults, as a deployment would."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        model = self._path or self.model.SerializeToString()
        try:
            session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))
        except Exception as error:  # ONNX Runtime's errors share no narrower class.
            raise TensorQLError(f"ONNX Runtime cannot run the model as a whole: {error}") from error

    def fixed_sizes(self, name: str) -> tuple[int, ...]:
        """Return the shape of an input, with 0 for an axis that may have any length."""
        return tuple(max(0, axis.dim_value) for axis in self.inputs[name].type.tensor_type.shape.dim)

    def initializers(self) -> dict[str, Array]:
        return {name: self._weight(name) for name in self._weights}

    def _reordered(self, operator: str, value: Array) -> Array:
        """ONNX Runtime's own operators know the size of this processor's blocks of channels."""
        attributes = {"channels": value.shape[1]} if operator == "ReorderOutput" else {}
        node = onnx.helper.make_node(operator, ["x"], ["y"], domain=_BLOCKED_DOMAIN, **attributes)
        return cast(Array, self._run(node, ["x"], {"x": value})["y"])

    def _is_weight(self, name: str) -> bool:
        return name in self._weights or name in self._sparse

    def _weight(self, name: str) -> Any:
        return onnx.numpy_helper.to_array(self._whole(name))

    def _whole(self, name: str) -> Any:
        """An initializer with its data, which stays in memory only while a node needs it."""
        if name not in self._weights:
            raise TensorQLError(f"the ONNX model uses '{name}' before any node computes it")
        tensor = self._weights[name]
        if onnx.external_data_helper.uses_external_data(tensor):
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
            self._load(tensor)
        return tensor

    def _load(self, tensor: Any) -> None:
        """The onnx library refuses external data behind a link, and the Hub's cache is made of links."""
        if not onnx.external_data_helper.uses_external_data(tensor):
            return
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        try:
            location = locate(os.path.dirname(self._path or "") or ".").child(place.location)
            file = location.filesystem.blob(location.path)
            start = place.offset or 0
            with reading():
                tensor.raw_data = bytes(
                    file.read(start, file.size - start if place.length is None else place.length)
                )
        except TensorQLError as error:
            raise TensorQLError(f"cannot read the external data of '{tensor.name}': {error}") from error
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]

    def _run(self, node: Any, read: list[str], values: Mapping[str, Any]) -> dict[str, Any]:
        written = [name for name in node.output if name]
        graph = onnx.GraphProto(name="node", node=[node])
        feeds = {}
        alone = graph.node[0]
        # With the names taken out, one session serves every node of a kind. Subgraphs use the names.
        local = {name: f"v{at}" for at, name in enumerate([*read, *written])} if not _subgraphs(node) else {}
        alone.name = alone.doc_string = ""
        alone.input[:] = [local.get(name, name) for name in node.input]
        alone.output[:] = [local.get(name, name) for name in node.output]
        graph.output.extend(onnx.ValueInfoProto(name=local.get(name, name)) for name in written)
        for name in read:
            own = local.get(name, name)
            if name in self._sparse and name not in values:
                graph.sparse_initializer.append(self._sparse[name])
                graph.sparse_initializer[-1].values.name = own
            elif name in values or not _is_exotic(self._weights.get(name)):
                feeds[own] = values[name] if name in values else self._weight(name)
                graph.input.append(_declaration(own, feeds[own], self._types.get(name)))
            else:
                graph.initializer.append(self._whole(name))
                graph.initializer[-1].name = own
        try:
            session = self._session(graph)
            results = session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors share no narrower class.
            label = node.name or some_of(written)
            raise TensorQLError(
                f"ONNX Runtime cannot run the {node.op_type} node {label}: {error}"
            ) from error
        for name, output in zip(written, session.get_outputs()):
            if output.type.startswith(("seq(", "optional(")):
                self._types[name] = output.type
        return dict(zip(written, results))

    def _session(self, graph: Any) -> Any:
        model = onnx.ModelProto(
            ir_version=max(4, self.model.ir_version),
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            graph=graph,
        )
        for tensor in onnx.external_data_helper._get_all_tensors(model):
            self._load(tensor)
        if (text := model.SerializeToString()) in self._sessions:
            return self._sessions[text]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.enable_cpu_mem_arena = False  # Each session's arena would keep its largest values' memory.
        options.intra_op_num_threads = 1  # And each would have a pool of threads.
        session = onnxruntime.InferenceSession(text, options, providers=["CPUExecutionProvider"])
        # A session that is used again would go on in its stream of random numbers.
        is_seeded = any(attribute.name == "seed" for attribute in graph.node[0].attribute)
        if graph.input and not graph.initializer and not is_seeded:
            self._sessions[text] = session
        return session


def _loaded(path: Any) -> Any:
    from google.protobuf.message import DecodeError

    if not isinstance(path, str | os.PathLike):
        raise TensorQLError(f"give the path of an ONNX model, not a {type(path).__name__}")
    try:
        with os_errors(f"read '{path}'"):
            model = onnx.load(os.path.expanduser(path), "protobuf", load_external_data=False)
    except DecodeError:
        raise TensorQLError(f"'{path}' is not an ONNX model, or is cut short") from None
    if not model.graph.output:
        raise TensorQLError(f"'{path}' is not an ONNX model: it has no graph with outputs")
    return model


def _gives_blocks(node: Any, blocked: set[str]) -> bool:
    """An optimised graph keeps images in blocks of channels, under the shape that they had before."""
    if node.domain == _BLOCKED_DOMAIN:
        return bool(node.op_type != "ReorderOutput")
    return not blocked.isdisjoint(node.input)


def _subgraphs(node: Any) -> list[Any]:
    return [graph for item in node.attribute for graph in ([item.g] if item.HasField("g") else item.graphs)]


def _names_read(node: Any) -> Iterator[str]:
    """With those that the node's subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in _names_read(inner) if name not in own)
        yield from (item.name for item in graph.output if item.name not in own)


def _is_exotic(weight: Any) -> bool:
    """Of a type such as int4, which ONNX Runtime does not take from numpy."""
    return weight is not None and weight.data_type > onnx.TensorProto.COMPLEX128


def _declaration(name: str, value: Any, known_type: str | None) -> Any:
    if known_type:
        return onnx.helper.make_value_info(name, _parsed_type(known_type))
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _parsed_type(text: str) -> Any:
    """Read a type as ONNX Runtime spells it, such as `seq(tensor(int64))`."""
    outer, _, inner = text.removesuffix(")").partition("(")
    if outer == "tensor":
        return onnx.helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), None)
    make = onnx.helper.make_sequence_type_proto if outer == "seq" else onnx.helper.make_optional_type_proto
    return make(_parsed_type(inner))


def _as_declared(given: Any, info: Any) -> Array:
    value = as_numpy(given)
    declared = info.type.tensor_type
    if not declared.elem_type:
        raise TensorQLError(f"the ONNX model's input '{info.name}' is not a tensor")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim]
    fits = len(sizes) == value.ndim and all(size in (None, own) for size, own in zip(sizes, value.shape))
    if declared.HasField("shape") and not fits:
        wanted = ", ".join(
            str(size or axis.dim_param or "?") for size, axis in zip(sizes, declared.shape.dim)
        )
        raise TensorQLError(f"the ONNX model's input '{info.name}' is [{wanted}], not {list(value.shape)}")
    with np.errstate(invalid="ignore"):
        converted: Array = value.astype(dtype)
    if not dtype_of(dtype).inexact and not np.array_equal(converted, value):
        raise TensorQLError(
            f"the ONNX model's input '{info.name}' is {dtype}, which cannot hold these values"
        )
    return converted
