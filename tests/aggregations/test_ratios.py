"""`k3`, `mean_ratio` and `ratio_pct` agree with exact arithmetic, and obey the rules of every metric."""

import math

import numpy as np
import pytest
from support import exact

import tensorql as tql
from tensorql.core.boxes import BLOCK

METRICS = "k3, mean_ratio, ratio_pct(0.8, 1.25) as ratio_pct"


def measured(ref, act, **options):
    return tql.diff(ref, act, select=f"status, {METRICS}", **options).rows


def assert_exact(row, ref, act):
    assert not exact.disagreements(row, exact.ratios(np.asarray(ref), np.asarray(act), 0.8, 1.25))


@pytest.mark.parametrize("size", [1e-300, 1e-150, 1e-17, 1e-9, 1e-5, 0.003, 0.005, 0.3, 20, 650, 1e300])
def test_every_size_of_difference(size):
    random = np.random.default_rng(0)
    ref = -size * random.random(12)
    act = -size * random.random(12)
    [row] = measured(ref, act)
    assert_exact(row, ref, act)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.int64])
def test_other_types(dtype):
    ref, act = np.random.default_rng(1).uniform(-4, 0, (2, 20)).astype(dtype)
    [row] = measured(ref, act)
    assert_exact(row, ref, act)


@pytest.mark.parametrize("d", [712.0, -712.0, -1.5e308])
def test_a_mean_is_finite_where_only_its_sum_would_overflow(d):
    act = np.zeros(1000)
    act[:3] = d
    [row] = measured(np.zeros(1000), act)
    assert math.isfinite(row["k3"])
    assert_exact(row, np.zeros(1000), act)


@pytest.mark.parametrize(("r", "a"), [(-800.0, 0.0), (-1e308, 1e308), (1e308, -1e308)])
def test_overflow_gives_infinity(r, a):
    [row] = measured(np.array([r, 0.0]), np.array([a, 0.0]))
    assert (row["k3"], row["mean_ratio"], row["ratio_pct"]) == (math.inf, math.inf, 50)


@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
def test_stored_blocks_that_are_skipped_count_as_ratios_of_one(kernel, tmp_path):
    ref = np.full(2 * BLOCK + 5, -1, np.float32)
    act = ref.copy()
    act[-3:] = [-0.5, -1.1, -4]
    script = f"set kernel = {kernel}; ingest $ref as r; ingest $act as a; "
    script += f"diff r a select {METRICS}, ratio_pct(1.5, inf) as high"
    with tql.connect(tmp_path / "store") as db:
        [row] = db.execute(script, ref=ref, act=act)[-1].rows
    assert_exact(row, ref, act)
    assert row["high"] == pytest.approx(100 / len(ref))


def test_matched_infinities_are_compared_and_what_is_left_out_is_not():
    ref = np.array([-1, -np.inf, -2, np.nan, -3])
    act = np.array([-1.5, -np.inf, -2.1, -1, 1e30])
    mask = np.array([1, 1, 1, 0, 0])
    _, masked = measured({"m": mask, "x": ref}, {"m": mask, "x": act}, mask="m")
    assert_exact(masked, [-1, 0, -2], [-1.5, 0, -2.1])
    [finite] = measured(ref[:4], act[:4], finite_only=True)
    assert_exact(finite, [-1, -2], [-1.5, -2.1])


def test_rows_and_groups_are_weighted_by_element():
    random = np.random.default_rng(2)
    ref, act = ({"a": -random.random((3, 4)), "b": -random.random(2)} for _ in range(2))
    [pooled] = measured(ref, act, group_by="()")
    assert_exact(pooled, np.append(ref["a"], ref["b"]), np.append(act["a"], act["b"]))
    for row, ours, theirs in zip(measured(ref["a"], act["a"], per_axis=0), ref["a"], act["a"], strict=True):
        assert_exact(row, ours, theirs)


@pytest.mark.parametrize("grouping", [{}, {"group_by": "()"}])
@pytest.mark.parametrize("gate", ["k3 < 1", "mean_ratio < 2", "ratio_pct(0, 2) > 10", "ratio_pct(2, 9) < 90"])
@pytest.mark.parametrize("broken", [[-1.0, np.nan], [-1.0, -np.inf], [-1.0], None])
def test_no_gate_passes_a_broken_row(broken, gate, grouping):
    ref = {"sound": [-1.0] * 99, "x": [-1.0, -2.0]}
    assert tql.diff(ref, ref, expect=gate, **grouping).passed
    assert tql.diff(ref, ref | {"x": broken}, expect=gate, **grouping).passed is False
    assert measured(ref, ref | {"x": broken}, **grouping)[-1]["ratio_pct"] is None


def test_the_ends_of_a_range_are_included_and_exact():
    act = np.array([0, 1e-30, -1e-30, -900])
    select = "ratio_pct(1, 1) as one, ratio_pct(0, 1) as below, ratio_pct(-1, 0) as none"
    assert tql.diff(np.zeros(4), act, select=select).rows == [{"one": 25, "below": 75, "none": 0}]


def test_an_imaginary_error_is_not_passed():
    for gate in ("k3 < 0.1", "mean_ratio < 1.1", "ratio_pct(0.9, 1.1) = 100"):
        assert tql.diff(np.ones(3, complex), np.ones(3) + 1j, expect=gate).passed is False


@pytest.mark.parametrize(
    ("call", "message"),
    [("ratio_pct(1)", "takes 2 arguments"), ("ratio_pct(nan, 1)", "NaN"), ("ratio_pct(2, 1)", "lower end")],
)
def test_bad_arguments(call, message):
    with pytest.raises(tql.TensorQLError, match=message):
        tql.diff([1.0], [1.0], select=call)


def test_they_must_be_named():
    assert not {"k3", "mean_ratio", "ratio_pct"} & set(tql.diff([1.0], [2.0], select="*").columns)
