"""Each of ONNX Runtime's quantisers on small models: every weight pairs with the one that it came from."""

import numpy as np
import pytest
from support.views import arrays_of, view

import tensorql as tql
from tensorql.formats.source import open_source

pytestmark = pytest.mark.heavy

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
n_bits = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
QuantFormat, QuantType = quantization.QuantFormat, quantization.QuantType

ROWS = "(float[4,64] x) => (float[4,64] y)"
IMAGES = "(float[1,4,8,8] x) => (float[1,4,?,?] y)"
STEPS = "(float[2,1,16] x) => (float[2,1,1,4] y)"
SQUARE = (64, 64)
# The matrices are square where they can be, so that only their values show a wrong layout.
MODELS = {
    "MatMul": (ROWS, "y = MatMul(x, w)", {"w": SQUARE}),
    "ragged MatMul": ("(float[4,50] x) => (float[4,7] y)", "y = MatMul(x, w)", {"w": (50, 7)}),
    "MatMul from the left": ("(float[64,4] x) => (float[64,4] y)", "y = MatMul(w, x)", {"w": SQUARE}),
    "shared MatMul": (ROWS, "h = MatMul(x, w) y = MatMul(h, w)", {"w": SQUARE}),
    "Transpose": (
        ROWS,
        "t = Transpose<perm=[1,0]>(w) h = MatMul(x, t) y = MatMul(h, v)",
        {"w": SQUARE, "v": SQUARE},
    ),
    "Gemm": (ROWS, "y = Gemm(x, w, b)", {"w": SQUARE, "b": (64,)}),
    "transposed Gemm": (ROWS, "y = Gemm<transB=1>(x, w, b)", {"w": SQUARE, "b": (64,)}),
    "Add and Mul": (
        ROWS,
        "h = MatMul(x, w) g = Add(h, b) y = Mul(c, g)",
        {"w": SQUARE, "b": (64,), "c": (64,)},
    ),
    "Concat": (
        "(float[4,64] x) => (float[8,64] y)",
        "h = MatMul(x, w) y = Concat<axis=0>(h, c)",
        {"w": SQUARE, "c": (4, 64)},
    ),
    "Conv": (IMAGES, "y = Conv(x, w, b)", {"w": (4, 4, 4, 4), "b": (4,)}),
    "ConvTranspose": (
        IMAGES.replace("?", "11"),
        "y = ConvTranspose(x, w, b)",
        {"w": (4, 4, 4, 4), "b": (4,)},
    ),
    "Gather": ("(int64[4] x) => (float[4,64] y)", "y = Gather(w, x)", {"w": SQUARE}),
    "LSTM": (STEPS, "y = LSTM<hidden_size=4>(x, w, r)", {"w": (1, 16, 16), "r": (1, 16, 4)}),
    "two-way LSTM": (
        "(float[2,1,16] x) => (float[2,2,1,4] y)",
        'y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r)',
        {"w": (2, 16, 16), "r": (2, 16, 4)},
    ),
    "Attention": (
        "(float[1,4,16] x) => (float[1,4,16] y)",
        "y = com.microsoft.Attention<num_heads=2>(x, w, b)",
        {"w": (16, 48), "b": (48,)},
    ),
    "embeddings": (
        "(int32[1,4] x) => (float[1,4,16] y, int32[1] m)",
        "y, m = com.microsoft.EmbedLayerNormalization(x, x, w, p, s, g, b)",
        {"w": (16, 16), "p": (16, 16), "s": (16, 16), "g": (16,), "b": (16,)},
    ),
}


def built(signature, body, shapes):
    rng = np.random.default_rng(0)
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        for axis, size in enumerate(shape):  # Scales that are laid along the wrong axis must show.
            values = np.swapaxes(np.swapaxes(values, axis, -1) * rng.uniform(0.5, 1, size), axis, -1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    for number, node in enumerate(model.graph.node):
        node.name = f"node{number}"
    onnx.save(model, "base.onnx")
    return model


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, model):
        declared = model.graph.input[0].type.tensor_type
        values = np.random.default_rng(1).uniform(0, 3, [axis.dim_value for axis in declared.shape.dim])
        self.batches = iter([{"x": values.astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))}])

    def get_next(self):
        return next(self.batches, None)


def dynamic(**options):
    return lambda model: quantization.quantize_dynamic("base.onnx", "q.onnx", **options)


def static(form, **options):
    def quantize(model):
        quantization.quantize_static("base.onnx", "q.onnx", Calibration(model), QuantFormat[form], **options)

    return quantize


def weight_only(make_config, bits=4):
    def quantize(model):
        config = make_config(model)
        quantizer = n_bits.MatMulNBitsQuantizer(model, bits=bits, block_size=32, algo_config=config)
        quantizer.process()
        onnx.save(getattr(quantizer.model, "model", quantizer.model), "q.onnx")

    return quantize


def default(bits=4, block_size=32, **options):
    return weight_only(lambda _: n_bits.DefaultWeightOnlyQuantConfig(block_size, bits=bits, **options), bits)


def bnb4(quant_type):
    def quantize(model):
        from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

        quantizer = MatMulBnb4Quantizer(model, quant_type, 32)
        quantizer.process()
        onnx.save(quantizer.model.model, "q.onnx")

    return quantize


EIGHT_BITS = {
    "dynamic": dynamic(),
    "dynamic by channel": dynamic(per_channel=True),
    "dynamic, unsigned": dynamic(weight_type=QuantType.QUInt8, extra_options={"MatMulConstBOnly": False}),
    "QOperator": static("QOperator", activation_type=QuantType.QUInt8),
    "QOperator by channel": static("QOperator", activation_type=QuantType.QUInt8, per_channel=True),
    "QDQ": static("QDQ"),
    "QDQ by channel": static("QDQ", per_channel=True),
    "QDQ, 16 bits": static("QDQ", weight_type=QuantType.QInt16, extra_options={"UseQDQContribOps": True}),
}
WEIGHT_ONLY = {
    "4 bits": default(),
    "4 bits, symmetric": default(is_symmetric=True),
    "8 bits": default(8),
    "QDQ": default(quant_format=QuantFormat.QDQ),
    "QDQ, symmetric": default(quant_format=QuantFormat.QDQ, is_symmetric=True),
    "QDQ by channel": default(quant_format=QuantFormat.QDQ, is_symmetric=True, channel_wised_quantize=True),
    "RTN": weight_only(lambda _: n_bits.RTNWeightOnlyQuantConfig()),
    "k-quant": weight_only(lambda _: n_bits.KQuantWeightOnlyQuantConfig()),
    "HQQ": weight_only(lambda _: n_bits.HQQWeightOnlyQuantConfig(32)),
    "fp4": bnb4(0),
    "nf4": bnb4(1),
}


def assert_pairs(shapes, bound):
    rows = tql.connect().query("diff 'base.onnx' ('q.onnx' | dequantize) select name, status, rel_l2").rows
    errors = {row["name"]: row["rel_l2"] for row in rows if row["name"] in shapes}
    assert errors.keys() == shapes.keys()
    assert all(error is not None and error < bound for error in errors.values()), rows
    assert not failed_values()


def failed_values():
    result = tql.connect().query(
        "diff 'base.onnx' ('q.onnx' | dequantize) expect rel_l2 < 1 select name, kind"
    )
    return [row["name"] for row in result.rows if row["kind"] == "value"]


@pytest.mark.parametrize("quantizer", EIGHT_BITS)
@pytest.mark.parametrize("name", MODELS)
def test_eight_bit_quantisers(name, quantizer):
    EIGHT_BITS[quantizer](built(*MODELS[name]))
    assert_pairs(MODELS[name][2], 0.03)


@pytest.mark.parametrize("quantizer", WEIGHT_ONLY)
@pytest.mark.parametrize("shape", [SQUARE, (128, 6)])
def test_weight_only_quantisers_against_the_runtime(shape, quantizer):
    n_in, n_out = shape
    model = built(f"(float[?,{n_in}] x) => (float[?,{n_out}] y)", "y = MatMul(x, w)", {"w": shape})
    WEIGHT_ONLY[quantizer](model)
    assert_pairs({"w": shape}, 0.2)
    assert_decodes_as_run(np.eye(n_in, dtype=np.float32))


def assert_decodes_as_run(x):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = runtime.InferenceSession("q.onnx", options).run(None, {"x": x})
    (found,) = arrays_of(view(open_source("q.onnx"), "dequantize")).values()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_block_quantised_gather(axis, symmetric):
    model = built("(int64[?] x) => (float[?,64] y)", *MODELS["Gather"][1:])
    default(is_symmetric=symmetric, op_types_to_quantize=("Gather",), quant_axes=(("Gather", axis),))(model)
    assert_pairs({"w": SQUARE}, 0.2)
    assert_decodes_as_run(np.arange(64))


@pytest.mark.parametrize("with_zero", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_gather_of_packed_bytes(bits, with_zero):
    rng = np.random.default_rng(0)
    tensors = {"w": rng.integers(0, 256, (5, 6 * bits), np.uint8), "s": rng.random((5, 3), np.float32)}
    if with_zero:
        tensors["z"] = rng.integers(0, 256, (5, -(-3 * bits // 8)), np.uint8)
    call = f"GatherBlockQuantized<bits={bits}, block_size=16>(w, x, s{', z' * with_zero})"
    model = built("(int64[?] x) => (float[?,48] y)", f"y = com.microsoft.{call}", {})
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in tensors.items())
    onnx.save(model, "q.onnx")
    assert_decodes_as_run(np.arange(5))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", ["QInt8", "QUInt8", "QInt4"])
def test_a_weight_that_the_graph_quantises_as_it_runs(weight_type, per_channel):
    found = []
    for as_floats in (False, True):
        options = {"AddQDQPairToWeight": as_floats}
        types = {"weight_type": QuantType[weight_type], "activation_type": QuantType.QUInt8}
        static("QDQ", per_channel=per_channel, extra_options=options, **types)(built(*MODELS["MatMul"]))
        found.append(arrays_of(view(open_source("q.onnx"), "dequantize"))["w"])
    np.testing.assert_array_equal(*found)


def test_floats_that_the_quantiser_only_renames():
    shapes = {"e": SQUARE, "w": SQUARE, "b": (64,)}
    model = built("(int64[4] x) => (float[4,64] y)", "h = Gather(e, x) y = Gemm<transB=1>(h, w, b)", shapes)
    dynamic(op_types_to_quantize=["Gather"])(model)
    assert_pairs(shapes, 0.03)
    float8 = dict.fromkeys(("weight_type", "activation_type"), QuantType.QFLOAT8E4M3FN)
    for form in ("QDQ", "QOperator"):
        model = built(*MODELS["transposed Gemm"])
        static(form, calibrate_method=quantization.CalibrationMethod.Distribution, **float8)(model)
        assert_pairs(MODELS["transposed Gemm"][2], 0.2)


def test_a_node_that_the_quantiser_kept_is_still_compared():
    dynamic()(built(ROWS, "h = MatMul(x, w) g = Tanh(h) y = Elu<alpha=1.0>(g)", {"w": SQUARE}))
    built(ROWS, "h = MatMul(x, w) g = Erf(h) y = Elu<alpha=0.5>(g)", {"w": SQUARE})
    assert sorted(failed_values()) == ["node1:op", "node2.alpha"]


def test_a_weight_that_is_quantised_in_two_layouts():
    body = "h = Gather(w, x) y = Gemm<transB=1>(h, w)"
    dynamic()(built("(int64[4] x) => (float[4,64] y)", body, {"w": SQUARE}))
    assert_pairs({"w": SQUARE}, 0.03)
    found = arrays_of(view(open_source("q.onnx"), "dequantize"))
    np.testing.assert_allclose(found["w_Transposed_quantized"].T, found["w"], atol=0.05)


def test_the_bias_of_a_scaled_gemm_is_what_the_runtime_adds():
    model = built(ROWS, "y = Gemm<alpha=0.5>(x, w, b)", {"w": SQUARE, "b": (64,)})
    EIGHT_BITS["QOperator by channel"](model)
    (added,) = runtime.InferenceSession("q.onnx").run(None, {"x": np.zeros((4, 64), np.float32)})
    stored = arrays_of(open_source("q.onnx"))
    found = arrays_of(view(open_source("q.onnx"), "dequantize"))
    np.testing.assert_allclose(found["b"], added[0], atol=0.51 * stored["y_scale"])


@pytest.mark.parametrize("quantizer", EIGHT_BITS)
def test_a_node_that_no_quantiser_drops_is_missed(quantizer):
    EIGHT_BITS[quantizer](built(ROWS, "y = MatMul(x, w)", {"w": SQUARE}))
    built(ROWS, "h = MatMul(x, w) y = Tanh(h)", {"w": SQUARE})
    assert "node1:op" in failed_values()


def test_the_shape_that_a_quantiser_adds_for_a_bias_is_not_extra():
    dynamic()(built(IMAGES, "y = Conv(x, w, b)", {"w": (4, 4, 3, 3), "b": (4,)}))
    assert tql.connect().query("diff 'base.onnx' ('q.onnx' | dequantize) expect rel_l2 < 0.1").passed
