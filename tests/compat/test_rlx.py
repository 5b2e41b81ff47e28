import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorql import TensorQLError
from tensorql.compat import parity_report, reference_inputs

OUTPUTS = [np.arange(1, 7, dtype=np.float32).reshape(2, 3) + index for index in range(12)]
FLAT = [output.ravel() for output in OUTPUTS]
BROKEN = {"cosine": 0.0, "max_abs_err": math.inf, "rel_err": math.inf}


@pytest.fixture
def reference(tmp_path):
    tensors = {f"out::{index}": output for index, output in enumerate(OUTPUTS)}
    save_file({**tensors, "in::ids": np.int64([[3, 4]]), "in::x": np.float16([0.5])}, tmp_path / "reference")
    return str(tmp_path / "reference")


def test_flat_outputs_are_judged_by_the_formulas(reference):
    off = FLAT[10] + np.float32([0, 0, 0, 0, 0, 0.0078125])
    report = parity_report([*FLAT[:10], off, FLAT[11].tolist()], reference)
    r, a = FLAT[10].astype(float), off.astype(float)
    assert list(report) == ["passed", "outputs", "cosine_threshold", "max_abs_threshold"]
    assert (report["passed"], report["cosine_threshold"], report["max_abs_threshold"]) == (True, 0.999, 0.01)
    assert report["outputs"][10] == {
        "index": 10,
        "cosine": pytest.approx(r @ a / np.linalg.norm(r) / np.linalg.norm(a), abs=1e-12),
        "max_abs_err": 0.0078125,
        "rel_err": 0.0078125 / 16,
        "numel": 6,
    }
    assert not parity_report([*FLAT[:10], off, FLAT[11]], reference, max_abs_threshold=0.007)["passed"]
    assert not parity_report([*FLAT[:10], off, FLAT[11]], reference, cosine_threshold=1)["passed"]


@pytest.mark.parametrize(("last", "numel"), [([], 0), ([FLAT[11][:5]], 5), ([FLAT[11] * np.nan], 6)])
def test_an_absent_short_or_nan_output_fails(reference, last, numel):
    report = parity_report([*FLAT[:11], *last], reference, cosine_threshold=-1, max_abs_threshold=math.inf)
    assert report["passed"] is False
    assert report["outputs"][11] == {"index": 11, **BROKEN, "numel": numel}


def test_an_output_without_a_reference_is_an_error(reference):
    with pytest.raises(TensorQLError, match="no 'out::12'"):
        parity_report([*FLAT, FLAT[0]], reference)


def test_comparing_nothing_fails():
    assert parity_report([], {"in::x": np.ones(1)})["passed"] is False
    assert parity_report([np.ones(0)], {"out::0": np.ones(0)})["passed"] is False


def test_inputs_come_as_float32(reference):
    inputs = reference_inputs(reference)
    assert {name: (array.dtype, array.tolist()) for name, array in inputs.items()} == {
        "ids": (np.float32, [[3, 4]]),
        "x": (np.float32, [0.5]),
    }
