"""The size of a compact baseline, and the bound on its estimate."""

import ml_dtypes
import numpy as np
import pytest
from support.baselines import BASELINE, check

from tensorql.formats.live import tensor_of
from tensorql.regression.sketch import sketch_of

BOUND = 0.25


@pytest.mark.parametrize("rows", [256, pytest.param(25_600, id="100MiB", marks=pytest.mark.heavy)])
def test_a_large_output_takes_a_few_kib_and_its_faults_are_caught(rows):
    output = np.random.default_rng(0).standard_normal((rows // 256, 512, 512), np.float32)
    check(output, update=True, compact=True)
    assert BASELINE.stat().st_size < 5 * 1024
    check(np.nextafter(output, np.inf), compact=True)
    with pytest.raises(AssertionError, match="1 differs"):
        check(output.swapaxes(1, 2), compact=True)
    output[-1, 77] *= 1.01
    with pytest.raises(AssertionError, match="1 differs"):
        check(output, compact=True, expect="rel_l2 < 1e-5")
    output[0, 1, 2] = np.nan
    with pytest.raises(AssertionError, match="1 nonfinite"):
        check(output, compact=True, expect="rel_l2 < 1")


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "c8", "i1"])
@pytest.mark.parametrize("shape", [(70_000,), (20_000, 4), (3, 8_000, 3)], ids=str)
def test_the_default_sees_one_wrong_row_among_many(dtype, shape):
    output = np.random.default_rng(0).uniform(1, 9, shape).astype(dtype)
    check(output, update=True, compact=True)
    check(output.copy(), compact=True)
    row = (1,) * max(len(shape) - 1, 1)
    for wrong in (0, -5):
        changed = output.copy()
        changed[row] = wrong
        with pytest.raises(AssertionError, match="1 differs"):
            check(changed, compact=True)
    check(changed, compact=True, expect="rel_l2 < 0.1")


def test_the_default_sees_a_zeroed_row_however_small_it_was():
    output = np.random.default_rng(0).standard_normal((20_000, 4), np.float32)
    output[5] *= 1e-6
    check(output, update=True, compact=True)
    output[5] = 0
    with pytest.raises(AssertionError, match="1 differs"):
        check(output, compact=True)


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16])
def test_the_default_passes_a_product_that_is_summed_in_another_order(dtype):
    random = np.random.default_rng(0)
    left = random.standard_normal((1024, 256), np.float32)
    right = random.standard_normal((256, 1024), np.float32)
    order = random.permutation(256)
    first = np.maximum(left @ right, 0).astype(dtype)
    second = np.maximum(left[:, order] @ right[order], 0).astype(dtype)
    assert (first != second).any()
    check(first, update=True, compact=True)
    check(second, compact=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (150_000,), (50_000, 3), (3, 2, 70_000)], ids=str)
def test_zero_rows_are_counted_across_reads(shape):
    values = np.asarray(np.random.default_rng(0).random(shape) < 0.5 / max((1, *shape[1:])), np.float32)
    filled = values.any(axis=-1) if len(shape) > 1 and values.size else values != 0
    assert sketch_of(tensor_of(values)).n_zero_rows == np.count_nonzero(~filled)


def errors(random, ref):
    yield random.standard_normal(ref.shape)
    yield random.standard_cauchy(ref.shape)
    yield ref
    yield np.ones_like(ref)
    for count in (1, 2, 3, 20):
        yield (random.permutation(ref.size) < count).reshape(ref.shape)
    for axis in (0, 1):
        yield ref * (np.indices(ref.shape)[axis] == random.integers(ref.shape[axis]))


def test_the_estimate_keeps_its_bound():
    ratios = []
    for seed in range(60):
        random = np.random.default_rng(seed)
        shape = (300, 500) if seed < 2 else random.integers(1, 90, 2)
        ref = random.standard_normal(shape) + random.choice([0, 100])
        baseline = sketch_of(tensor_of(ref))
        for error in errors(random, ref):
            act = ref + error * 10 ** random.uniform(-12, 0) * np.linalg.norm(ref) / np.linalg.norm(error)
            estimate = baseline.distance(sketch_of(tensor_of(act))) / baseline.l2
            ratios.append(estimate / (np.linalg.norm(act - ref) / np.linalg.norm(ref)))
    assert len(ratios) == 600
    assert np.abs(np.subtract(ratios, 1)).max() < BOUND
    assert np.std(ratios) < 0.033


def test_the_projections_never_change():
    """Baselines that are already recorded depend on them."""
    sketch = sketch_of(tensor_of(np.arange(70_000, dtype="<i4")))
    assert (sketch.digest, sketch.projections[[0, 7], [0, 63]].tolist()) == (
        "439e52759dacd9a1",
        [-1173336.0, 1457284.0],
    )
