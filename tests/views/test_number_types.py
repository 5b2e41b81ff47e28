import re

import ml_dtypes
import numpy as np
import pytest
from support.views import ar, values_of, view

from tensorql.core.dtypes import dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import ArrayTensor


def mapped(array, text, **more):
    return values_of(view({"w": array, **more}, f"map 'w' to {text}").tensor(0))


@pytest.mark.parametrize(
    ("value", "dtype", "text", "expected", "result_type"),
    [
        (255, "uint8", "x + 1", 256, "int64"),
        (0, "uint8", "x - 1", -1, "int64"),
        (-128, "int8", "-x", 128, "int64"),
        (True, "bool", "x + x", 2, "int64"),
        (2**53, "int64", "x + 1", 2**53 + 1, "int64"),
        (2**63, "uint64", "x + 5", 2**63 + 5, "uint64"),
        (3, "uint64", "x - 5", -2, "int64"),
        (7, "int32", "x / 2", 3.5, "float64"),
        (127, "int8", "matmul(x, x)", 127 * 127, "int64"),
        (60000, "float16", "x * 2", 120000, "float32"),
        (256, ml_dtypes.bfloat16, "x + 1", 257, "float32"),
        (448, ml_dtypes.float8_e4m3fn, "x * x", 448 * 448, "float32"),
        (2.0**100, "float32", "x * 1e30", 2.0**100 * 1e30, "float64"),
        (1, "float32", "x / 0", np.inf, "float32"),
        (np.inf, "float32", "x * 2", np.inf, "float32"),
        (1 + 2j, "complex64", "x * 2", 2 + 4j, "complex64"),
        (1.004, "float32", "cast(x, 'bf16')", 1.0078125, "bfloat16"),
        (66246, "float32", "cast(x, 'float16')", np.inf, "float16"),
        (-128.9, "float32", "cast(x, 'int8')", -128, "int8"),
    ],
)
def test_results_are_wide_enough(value, dtype, text, expected, result_type):
    got = mapped(np.array([value], dtype), text)
    assert (got.item(), got.dtype.name) == (expected, result_type)


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (2**63 - 1, "int64", "x + 1"),
        (-(2**63), "int64", "-x"),
        (2**32, "int64", "x * x"),
        (2**32, "int64", "matmul(x, x)"),
        (2**64 - 1, "uint64", "x + 1"),
        (3e38, "float32", "x + x"),
        (3e38, "float32", "matmul(x, x)"),
        (256, "int32", "cast(x, 'uint8')"),
        (8, "int32", "cast(x, 'int4')"),
        (-1, "int32", "cast(x, 'uint64')"),
        (np.nan, "float32", "cast(x, 'int32')"),
    ],
)
def test_what_cannot_fit_is_an_error(value, dtype, text):
    with pytest.raises(TensorQLError, match="does not fit"):
        mapped(np.array([value], dtype), text)


def test_bitcast_gives_untyped_bytes_their_type():
    values = np.array([1.5, -2], ml_dtypes.bfloat16)
    untyped = ArrayTensor(dtype_named("void16"), (2,), values.view(np.uint16))
    assert mapped(untyped, "bitcast(x, 'bfloat16') * 2").tolist() == [3, -4]
    for text in ("x * 2", "cast(x, 'bfloat16')"):
        with pytest.raises(TensorQLError, match=re.escape("bitcast(x, 'bfloat16')")):
            mapped(untyped, text)
    with pytest.raises(TensorQLError, match="16 bits of void16 as float32"):
        mapped(untyped, "bitcast(x, 'float32')")


@pytest.mark.parametrize(
    ("scale", "options", "spread"),
    [
        (np.float32([2]), "", 2),
        (ar(2), "", ar(2, 1)),
        (ar(4), "", ar(1, 4)),
        (ar(2, 1), "", ar(2, 1)),
        (ar(4), ", axis=-1", ar(1, 4)),
        (ar(2, 2), ", axis=1, block=3", ar(2, 2).repeat(3, 1)[:, :4]),
        (ar(2, 2), ", block=[2]", ar(2, 2).repeat(2, 1)),
    ],
)
def test_dequantize_spreads_its_scale(scale, options, spread):
    got = mapped(ar(2, 4, dtype=np.uint8), f"dequantize(x, tensor('s'), zero=3{options})", s=scale)
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, (ar(2, 4) - 3) * spread)


@pytest.mark.parametrize(
    ("scale", "options", "message"),
    [
        (ar(4), "", "ambiguous(?s:.*)axis=0 or axis=1"),
        (ar(2, 2), "", r"ambiguous(?s:.*)block=\[2, 2\]"),
        (ar(3), ", axis=0", "does not fit"),
        (ar(2, 2), ", block=[1, 2]", r"that takes \[4, 2\]"),
        (ar(1, 1), ", block=[2, 2]", r"that takes \[2, 2\]"),
    ],
)
def test_dequantize_never_guesses(scale, options, message):
    with pytest.raises(TensorQLError, match=message):
        mapped(ar(4, 4), f"dequantize(x, tensor('s'){options})", s=scale)
