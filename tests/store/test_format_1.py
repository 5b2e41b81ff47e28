"""format-1.zarr was written by TensorQL 0.1.0. Every later version must read it: never write it again."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.stores import assert_holds, read_with_zarr

import tensorql as tql

STORE = Path(__file__).with_name("format-1.zarr")

PLAIN = {
    "layers.0.weight": np.arange(-6, 6, dtype=np.float32).reshape(3, 4) / 4,
    "layers.0.bias": np.array([1.5, -0.0, np.nan, np.inf, -np.inf], ml_dtypes.bfloat16),
    "huge": np.array([1e300, -3e300]),
    "offset": np.array([1e4 + 0.01, 1e4 - 0.01, 1e4]),
    "ids é": np.array([(1 << 62) + 1, -3]),
    "flag": np.array(True),
    "phase": np.array([3 + 4j, 0], np.complex64),
    "scale": np.array([0.5, 448], ml_dtypes.float8_e4m3fn),
    "empty": np.zeros((0, 3), np.float16),
}
# In two chunks, with a gap before the second tensor.
PACKED = {"a": np.ones(5, np.float32), "b": (np.arange(600_000, dtype=np.float32) % 7).reshape(600, 1000)}
TRACE = [
    {"name": "z", "step": 0, "rank": 1, "graph": 2, "kind": "input", "op": "Conv", "node": "n/1", "slot": 0},
    {"name": "a", "step": 0, "rank": 1, "graph": 2, "kind": None, "op": None, "node": None, "slot": None},
    {"name": "words", "step": 1, "rank": 1, "graph": 2, "kind": None, "op": None, "node": None, "slot": None},
]
STATISTICS = (
    "min",
    "max",
    "mean",
    "std",
    "abs_mean",
    "l2",
    "n_nan",
    "n_posinf",
    "n_neginf",
    "n_zero",
    "n_neg",
)


@pytest.fixture
def db():
    return tql.connect(STORE)


def test_the_snapshots_are_listed_and_intact(db):
    rows = db.query("show snapshots").rows
    assert [(row["name"], row["tensors"], row["codec"]) for row in rows] == [
        ("packed", 2, "zstd"),
        ("plain", 9, None),
        ("trace", 3, None),
    ]
    assert [db.query("verify $name", name=row["name"]).rows[0]["blocks"] for row in rows] == [6, 8, 2]


@pytest.mark.parametrize(("name", "tensors"), [("plain", PLAIN), ("packed", PACKED)])
def test_values_digests_and_statistics_still_mean_the_same(db, name, tensors):
    assert_holds(db, name, tensors)
    for key, values in tensors.items():
        assert not values.size or read_with_zarr(STORE, name, key).tobytes() == values.tobytes()
    query = f"stats $source select name, digest, {', '.join(STATISTICS)}"
    stored = db.query(query, source=name)
    assert stored.summary["bytes_read"] == 0
    for row, fresh in zip(stored.rows, db.query(query, source=tensors).rows, strict=True):
        assert row == {k: pytest.approx(v, rel=1e-9) if isinstance(v, float) else v for k, v in fresh.items()}


def test_the_catalog_columns(db):
    assert db.query(f"list trace select {', '.join(TRACE[0])}").rows == TRACE
    result = db.query("diff trace trace")
    assert [row["status"] for row in result.rows] == ["equal", "equal", "unchecked"]
    assert result.summary["order"] == "execution"
