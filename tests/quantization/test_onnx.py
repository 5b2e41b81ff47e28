"""Quantised ONNX weights against onnx's reference evaluator."""

import numpy as np
import pytest
from support.views import arrays_of, view

import tensorql as tql
from tensorql.core.errors import TensorQLError
from tensorql.formats.source import open_source

onnx = pytest.importorskip("onnx")
RNG = np.random.default_rng(0)


def saved(nodes, tensors, inputs=()):
    def described(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

    initializers = [onnx.numpy_helper.from_array(values, name) for name, values in tensors.items()]
    graph = onnx.helper.make_graph(nodes, "g", list(map(described, inputs)), [described("y")], initializers)
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
    onnx.save(model, "model.onnx")
    return model


@pytest.mark.parametrize(
    ("dtype", "shape", "scale_shape", "attributes"),
    [
        ("uint8", (5, 7), (), {}),
        ("int8", (6, 6), (6,), {}),
        ("int8", (6, 6), (6,), {"axis": 0}),
        ("int8", (4, 3, 2, 2), (4,), {"axis": 0}),
        ("int4", (37, 5), (3, 5), {"axis": 0, "block_size": 16}),
        ("uint4", (3, 37), (3, 3), {"axis": -1, "block_size": 16}),
        ("int16", (5,), (5,), {"axis": 0}),
    ],
)
def test_dequantize_linear(dtype, shape, scale_shape, attributes):
    import ml_dtypes
    from onnx.reference import ReferenceEvaluator

    def codes(shape):
        return np.asarray(RNG.integers(0, 16, shape) - 8 * dtype.startswith("i")).astype(
            getattr(ml_dtypes, dtype, dtype)
        )

    scale = np.asarray(RNG.random(scale_shape), np.float32)
    tensors = {"w_quantized": codes(shape), "{s}": scale, "z": codes(scale_shape)}
    model = saved([onnx.helper.make_node("DequantizeLinear", list(tensors), ["y"], **attributes)], tensors)
    db = tql.connect()
    db.execute("ingest 'model.onnx' as stored")
    base = {"w": ReferenceEvaluator(model).run(None, {})[0]}
    for source in ("'model.onnx'", "stored"):
        assert db.query(f"diff $base ({source} | dequantize) expect max_abs = 0", base=base).passed
    assert db.query("list (stored | dequantize) select storage").rows == [{"storage": f"onnx {dtype}"}]


def test_an_absent_scale_is_an_error():
    saved([onnx.helper.make_node("DequantizeLinear", ["w", "s"], ["y"])], {"w": np.ones(3, np.int8)})
    with pytest.raises(TensorQLError, match="its scale, 's', is absent"):
        view(open_source("model.onnx"), "dequantize")


CODES = np.arange(16, dtype=np.int8).reshape(4, 4)
SCALES = np.array([1, 2, 4, 8], np.float32)
node = onnx.helper.make_node


def dequantized():
    return view(open_source("model.onnx"), "dequantize")


def test_parts_in_constants_behind_an_identity_and_in_a_subgraph():
    def branch(scale):
        constant = node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(CODES))
        nodes = [constant, node("DequantizeLinear", ["w", scale], ["out"], axis=0)]
        return onnx.helper.make_graph(nodes, "branch", [], [])

    choice = node("If", ["c"], ["y"], "if", then_branch=branch("alias"), else_branch=branch("half"))
    saved([node("Identity", ["s"], ["alias"]), choice], {"s": SCALES, "half": np.array(0.5, np.float32)})
    found = arrays_of(dequantized())
    assert list(found) == ["if.else_branch.w", "if.then_branch.w"]
    np.testing.assert_array_equal(found["if.then_branch.w"], CODES * SCALES[:, None])
    np.testing.assert_array_equal(found["if.else_branch.w"], CODES / 2)


PARTS = ["w_quantized", "w_scale"]
NOT_UNDERSTOOD = {
    "attribute 'rotation'": [node("DequantizeLinear", PARTS, ["y"], rotation=1)],
    "attribute 'axis'": [node("DequantizeLinear", PARTS, ["y"], axis="rows")],
    "has 4 inputs": [node("DequantizeLinear", [*PARTS, "", "x"], ["y"])],
    "domain 'vendor'": [node("DequantizeLinear", PARTS, ["y"], domain="vendor")],
    "FusedThing takes it": [node("FusedThing", PARTS, ["y"])],
    "is computed by the graph": [
        node("Neg", ["w_scale"], ["s"]),
        node("DequantizeLinear", ["w_quantized", "s"], ["y"]),
    ],
    "in different ways": [node("DequantizeLinear", PARTS, [f"y{axis}"], axis=axis) for axis in (0, 1)],
    "along which axis": [
        node("Transpose", ["w_quantized"], ["t"]),
        node("DequantizeLinear", ["t", "w_scale"], ["y"], axis=0),
    ],
}


@pytest.mark.parametrize("reason", NOT_UNDERSTOOD)
def test_what_is_not_understood_leaves_the_weight_unchecked(reason):
    saved(NOT_UNDERSTOOD[reason], {"w_quantized": CODES, "w_scale": SCALES})
    query = "diff $base ('model.onnx' | dequantize) where name = 'w' select status"
    (row,) = tql.connect().query(query, base={"w": CODES * SCALES}).rows
    assert row["status"] == "unchecked"
    assert reason in dequantized().catalog.optional["problem"][0]


@pytest.mark.parametrize(
    ("name", "op", "notes", "shape"),
    [
        ("w_Transposed_quantized", "MatMulInteger", {"op": "MatMulInteger", "axis": -1}, (4, 4)),
        ("w_DQ_Q4", "DequantizeLinear", {"op": "DequantizeLinear", "axis": 1}, (4, 4)),
        ("w_quantized", "DynamicQuantizeLSTM", {}, (1, 4, 4)),
    ],
)
def test_the_notes_that_earlier_releases_stored(name, op, notes, shape):
    tensors = {name: CODES.reshape(shape), "s": SCALES.reshape((*shape[:-2], 4))}
    snapshot = open_source(tensors).with_columns(op=[op, op], slot=[0, 1])
    values = {f"quantization.{name}.{key}": value for key, value in {"scale": "s", **notes}.items()}
    found = arrays_of(view(snapshot.with_values(values), "dequantize"))
    np.testing.assert_array_equal(found["w"], (CODES * SCALES).T.reshape(shape))
