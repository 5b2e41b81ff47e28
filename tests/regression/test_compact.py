"""The size of a compact baseline, and the bound on its estimate."""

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
