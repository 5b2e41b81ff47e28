"""Stores that releases wrote. Every later version must read them: never write them again.

Commit b47d633 wrote format-1.zarr, and e510bec wrote format-1-shared.zarr.
"""

import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.stores import assert_holds, files_under, holders, names_in, read_with_zarr

import tensorql as tql
from tensorql.store.store import Store

STORE = Path(__file__).with_name("format-1.zarr")
SHARED_STORE = Path(__file__).with_name("format-1-shared.zarr")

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


FROZEN = (np.arange(300_000) % 11).astype(np.float32).reshape(300, 1000)


def head(number):
    return np.arange(6, dtype=np.float32) + 1000.5 * number


def vacuumed_copy(original, copy):
    """git keeps no hard links, so chunks with the same bytes are linked again first."""
    shutil.copytree(original, copy)
    first_with = {}
    for path in sorted(copy.glob("snapshots/*/values/*/c.*")):
        if (first := first_with.setdefault(path.read_bytes(), path)) != path:
            path.unlink()
            os.link(first, path)
    tql.connect(copy).execute("vacuum")
    return copy


@pytest.fixture(params=["as written", "vacuumed"])
def store(request, tmp_path):
    return STORE if request.param == "as written" else vacuumed_copy(STORE, tmp_path / "copy")


@pytest.fixture
def db(store):
    return tql.connect(store)


@pytest.fixture(params=["as written", "vacuumed"])
def shared_store(request, tmp_path):
    return SHARED_STORE if request.param == "as written" else vacuumed_copy(SHARED_STORE, tmp_path / "copy")


@pytest.fixture
def shared(shared_store):
    return tql.connect(shared_store)


def test_the_snapshots_are_listed_and_intact(db):
    rows = db.query("show snapshots").rows
    assert [(row["name"], row["tensors"], row["codec"]) for row in rows] == [
        ("packed", 2, "zstd"),
        ("plain", 9, None),
        ("trace", 3, None),
    ]
    assert [db.query("verify $name", name=row["name"]).rows[0]["blocks"] for row in rows] == [6, 8, 2]


@pytest.mark.parametrize(("name", "tensors"), [("plain", PLAIN), ("packed", PACKED)])
def test_values_digests_and_statistics_still_mean_the_same(db, store, name, tensors):
    assert_holds(db, name, tensors)
    for key, values in tensors.items():
        assert not values.size or read_with_zarr(store, name, key).tobytes() == values.tobytes()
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


def test_snapshots_that_share_chunks_are_whole(shared):
    assert names_in(shared) == ["base", "model", "replay", "series", "trace", "tuned"]
    blocks = [shared.query("verify $name", name=name).rows[0]["blocks"] for name in names_in(shared)]
    assert blocks == [4, 1, 4, 8, 4, 4]
    assert_holds(shared, "base", {"frozen": FROZEN, "head": head(1)})
    assert_holds(shared, "tuned", {"frozen": FROZEN, "head": head(2)})


def test_a_vacuum_removes_what_an_older_drop_left(tmp_path):
    copy = vacuumed_copy(SHARED_STORE, tmp_path / "copy")
    assert len(holders(SHARED_STORE, head(9))) == 2
    assert holders(copy, head(9)) == []
    assert len([path for path in files_under(copy) if path.stat().st_nlink == 2]) == 2
    assert (
        tql.connect(copy).query("show snapshots").rows
        == tql.connect(SHARED_STORE).query("show snapshots").rows
    )


def test_a_series_with_runs(shared, shared_store):
    rows = shared.query("stats series where name = 'w' order by run, step select run, step, max").rows
    assert [tuple(row.values()) for row in rows] == [("a", 1, 1), ("a", 2, 2), ("b", 1, -1), ("b", 2, -2)]
    assert [row["l2"] for row in shared.query("stats series where name = 'still' select l2").rows] == [
        2**0.5
    ] * 4
    assert Store(str(shared_store)).open("series").plain_values == {
        f"epoch [run='{run}', step={step}]": step for run in "ab" for step in (1, 2)
    }


def test_plain_values_and_unread_parts(shared, shared_store):
    assert_holds(shared, "model", {"w": head(3)})
    model = Store(str(shared_store)).open("model")
    config = {"hidden_size": 6, "eps": 1e-5, "act": "gelu", "tied": True, "window": None, "cap": np.inf}
    assert model.plain_values == {f"config.{key}": value for key, value in config.items()}
    assert model.unread == {"extra.dat": "the model is read from 'model.safetensors'"}


def test_a_capture_and_its_replay(shared):
    result = shared.query("diff trace replay select name, op, max_abs")
    assert [tuple(row.values()) for row in result.rows] == [
        ("input:input", "Sequential", 0),
        ("0", "Linear", 5),
        ("1", "ReLU", 0),
        ("output", "Sequential", 0),
    ]
    assert (result.summary["replayed"], result.summary["origins"]) == (True, ["0"])
