"""Sums in float32 keep their bound, and leave maxima and statuses exact, whatever the values."""

import ml_dtypes
import numpy as np
import pytest

import tensorql as tql
from tensorql.aggregations.kernels import differences, narrow
from tensorql.core.boxes import BLOCK
from tensorql.jit import routine

BF16 = ml_dtypes.bfloat16
LENGTH = BLOCK + 4096 + 300


@pytest.fixture(params=[8, 16], ids="{} lanes".format, autouse=True)
def lanes(request, monkeypatch):
    """Either width runs on any CPU."""
    if request.param != routine.float32_lanes():
        for module in (differences, narrow):
            monkeypatch.setattr(module, "float32_lanes", lambda: request.param)
        name, features = routine.host()
        monkeypatch.setattr(routine, "host", lambda: (name, f"{features},"))  # It is compiled anew.


def compared(ref, act, options=""):
    columns = "status, max_abs, worst_index, mean_abs, rmse, rel_l2, cosine"
    script = f"set kernel = compiled; diff $r $a {options} select {columns}"
    return tql.connect().execute(script, r=ref, a=act)[-1].rows[0]


def assert_right(ref, act):
    found = compared(ref, act)
    r, a = ref.astype(float), act.astype(float)
    errors = abs(a - r)
    assert (found["max_abs"], found["worst_index"]) == (errors.max(), [errors.argmax()])
    norms = [np.linalg.norm(each) for each in (r, a, errors)]
    expected = {"mean_abs": errors.mean(), "rmse": norms[2] / len(r) ** 0.5, "rel_l2": norms[2] / norms[0]}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6, abs=0)
    assert found["cosine"] == pytest.approx(r @ a / norms[0] / norms[1], abs=1e-6)


@pytest.mark.parametrize("scale", [1, 1e-19, 1e-24, 1e-39, 1e18, 1e25, 6e37])
def test_no_sum_overflows_or_vanishes(scale):
    random = np.random.default_rng(0)
    ref, act = (scale * random.uniform(-5, 5, (2, LENGTH))).astype(BF16)
    assert_right(ref, act)
    assert_right(ref, ref.copy())


def test_tiny_errors_beside_ordinary_values():
    ref = np.ones(LENGTH, BF16)
    act = ref.copy()
    ref[7::9], act[7::9] = 1e-30, 3e-30
    assert_right(ref, act)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_terms_that_each_round_away(dtype):
    ref = np.where(np.arange(LENGTH) % 512 < 32, 1, 0.99 * 2.0**-12).astype(dtype)
    assert_right(ref, -ref)


def test_the_largest_error_is_exact_where_float32_would_tie():
    ref = np.zeros(LENGTH, BF16)
    act = np.ones(LENGTH, BF16)
    ref[[5, 9000, 70_000]] = -(2.0**-40), -(2.0**-30), -(2.0**-35)
    assert_right(ref, act)


@pytest.mark.parametrize("place", [0, 4095, 4096, BLOCK - 1, LENGTH - 1])
def test_one_change_among_equal_values(place):
    ref = np.random.default_rng(1).uniform(1, 2, LENGTH).astype(BF16)
    act = ref.copy()
    assert compared(ref, act)["status"] == "equal"
    for value, status in ((ref[place] + 2**-7, "close"), (4, "differs"), (np.nan, "nonfinite")):
        act[place] = value
        found = compared(ref, act)
        assert (found["status"], found["worst_index"]) == (status, [place])
    ref[place] = np.nan
    assert compared(ref, act)["status"] == "nonfinite"


def test_a_status_turns_exactly_at_the_tolerance():
    ref = np.ones(LENGTH, BF16)
    act = ref.copy()
    ref[50_000], act[50_000] = -(2.0**-40), 1
    statuses = [compared(ref, act, f"with atol = {1 + gap!r}")["status"] for gap in (2.0**-41, 2.0**-40)]
    assert statuses == ["differs", "close"]
    ref[50_000] = 0
    assert compared(ref, act, "with rtol = 1e300")["status"] == "differs"


@pytest.mark.parametrize(("scale", "mean"), [(1, 0), (1, 40), (1e-24, 0), (1e-39, 0), (1e25, 0), (5e37, 0)])
def test_columns_moments_and_relative_errors(scale, mean):
    random = np.random.default_rng(2)
    values = mean + random.uniform(-5, 5, (200, 16))
    ref, act = (
        (scale * each).astype(BF16) for each in (values, values + random.uniform(-1, 1, values.shape))
    )
    r, a = (each.astype(float) for each in (ref, act))
    script = "set kernel = compiled; diff $r $a select pearson, nmse, max_rel; diff $r $a per axis 1"
    _, whole, columns = tql.connect().execute(script, r=ref, a=act)
    (found,) = whole.rows
    assert found["pearson"] == pytest.approx(np.corrcoef(r.ravel(), a.ravel())[0, 1], abs=1e-6)
    assert found["nmse"] == pytest.approx(np.mean((a - r) ** 2) / r.var(), rel=1e-6)
    assert found["max_rel"] == ((abs(a - r) / abs(r)).max() if r.all() else None)
    assert [row["max_abs"] for row in columns] == abs(a - r).max(0).tolist()
    expected = np.linalg.norm(a - r, axis=0) / np.linalg.norm(r, axis=0)
    assert [row["rel_l2"] for row in columns] == pytest.approx(expected, rel=1e-6)
