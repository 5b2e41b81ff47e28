"""Baselines that a release wrote open whole and still judge. Never record those in `released/` anew."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.baselines import BASELINE, check

from tensorql.io.location import Location
from tensorql.regression.baseline import read_baseline

RAMP = np.arange(1, 13).reshape(3, 4)
TENSORS = {
    "float32": (RAMP / 7).astype("f4"),
    "bfloat16": (np.arange(10_000).reshape(-1, 2) % 9 + 1).astype(ml_dtypes.bfloat16),
    "float8": RAMP.astype(ml_dtypes.float8_e4m3fn),
    "widened": (RAMP / 4).astype(ml_dtypes.float8_e3m4),
    "complex128": RAMP / 3 + 1j,
    "int64": RAMP + 2**62,
    "bool": RAMP > 5,
    "scalar": np.float64(0.1),
    "empty": np.zeros((0, 2), "f4"),
    "masked": np.array([1, -np.inf], "f2"),
}
TEXTS = {"caption": "a 'café'\n", "labels.0": "cat", "labels.1": "dog"}
OUTPUTS = TENSORS | TEXTS
pytestmark = pytest.mark.parametrize("compact", [False, True], ids=["full", "compact"])


@pytest.fixture
def released(compact):
    BASELINE.parent.mkdir(parents=True)
    name = "compact" if compact else "full"
    shutil.copy(Path(__file__).parent / "released" / f"e510bec-{name}.safetensors", BASELINE)


def test_it_opens_whole_and_passes(released, compact):
    baseline = read_baseline(Location(str(BASELINE.resolve())))
    catalog = (baseline.outline() if compact else baseline).catalog
    dtypes = {name: catalog.dtype(row).name for row, name in enumerate(catalog.name)}
    widened = {} if compact else {"widened": "float32"}
    assert dtypes == {name: values.dtype.name for name, values in TENSORS.items()} | widened
    assert baseline.plain_values == TEXTS
    check(OUTPUTS, compact=compact)
    check(OUTPUTS, compact=compact, expect="status = 'equal'", strict=True)
    check(OUTPUTS | {"float32": np.nextafter(TENSORS["float32"], 9)}, compact=compact)


def test_it_fails_changed_text(released, compact):
    with pytest.raises(AssertionError, match="'dog' against 'fox'"):
        check(OUTPUTS | {"labels.1": "fox"}, compact=compact)


def test_it_fails_a_zeroed_row(released, compact):
    zeroed = TENSORS["bfloat16"].copy()
    zeroed[5] = 0
    with pytest.raises(AssertionError, match="1 differs"):
        check(OUTPUTS | {"bfloat16": zeroed}, compact=compact)
