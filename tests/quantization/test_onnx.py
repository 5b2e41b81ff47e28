"""Quantised ONNX weights against onnx's reference evaluator, and against ONNX Runtime."""

import numpy as np
import pytest
from support.quantized import assert_decodes_to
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


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["dynamic", "QDQ", "QOperator", "4 bits", "4 bits, symmetric"])
def test_what_onnx_runtime_quantises(method):
    runtime = pytest.importorskip("onnxruntime")
    from onnxruntime import quantization as q

    weight, identity = RNG.standard_normal((72, 72), np.float32), {"x": np.eye(72, dtype=np.float32)}
    weight *= RNG.uniform(0.1, 1, 72).astype(np.float32)
    model = saved([onnx.helper.make_node("MatMul", ["x", "w"], ["y"], "fc")], {"w": weight}, ["x"])
    if method == "dynamic":
        q.quantize_dynamic("model.onnx", "q.onnx", per_channel=True)
    elif method.startswith("Q"):
        reader = type("Reader", (), {"get_next": lambda _, batches=iter([identity]): next(batches, None)})()  # noqa: B008
        q.quantize_static("model.onnx", "q.onnx", reader, q.QuantFormat[method], per_channel=True)
    else:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric="symmetric" in method)
        quantizer.process()
        quantizer.model.save_model_to_file("q.onnx")
    found = arrays_of(view(open_source("q.onnx"), "dequantize"))
    assert list(found) == ["w"]
    if method.startswith("4"):
        assert_decodes_to(found["w"], runtime.InferenceSession("q.onnx").run(None, identity)[0])
    else:  # Its outputs are quantised too, so the weight is held to half a step instead.
        assert (abs(found["w"] - weight) <= 0.501 * abs(weight).max(axis=0) / 127).all()
