import threading

import numpy as np
import pytest
from support.stores import assert_holds, assert_tidy, read_with_zarr, sample, small_chunks  # noqa: F401

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.tensor import ArrayTensor


@pytest.fixture
def db(tmp_path):
    return tql.connect(tmp_path / "store")


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("codec", [None, "zstd"])
def test_what_is_written_equals_what_is_ingested(db, tmp_path, codec):
    rng = np.random.default_rng(0)
    tensors = {
        **sample(0),
        "long": rng.standard_normal(9 * BLOCK + 5, np.float32),
        "transposed": rng.standard_normal((300, 500)).T,
        "empty": np.zeros((0, 2), np.int8),
        "scalar": np.array(np.nan, np.float32),
    }
    with db.writer("written", codec=codec) as writer:
        for name, values in tensors.items():
            writer.add(name, values)
    db.execute("verify written; ingest $t as ingested", t=tensors)
    assert_holds(db, "written", tensors)
    assert np.array_equal(read_with_zarr(tmp_path / "store", "written", "long"), tensors["long"])
    query = "stats $s select name, min, max, mean, std, n_nan, digest order by name"
    assert db.query(query, s="written").rows == db.query(query, s="ingested").rows
    assert [row["name"] for row in db.query("list written").rows] == list(tensors)
    assert db.query("diff written ingested").summary["order"] == "execution"


def test_values_are_copied_when_added_and_keep_their_columns(db):
    values = np.zeros(3)
    with db.writer("run") as writer:
        for step in np.arange(3):
            values += 1
            writer.add("conv1", values, step=step, rank=1, kind="output", op="Conv")
    rows = db.query("stats run select step, rank, kind, op, max").rows
    assert [tuple(row.values()) for row in rows] == [(n, 1, "output", "Conv", n + 1) for n in range(3)]


def test_threads_can_share_a_writer(db):
    def add(thread):
        for number in range(20):
            writer.add(f"{thread}.{number}", np.full(3000, thread * 100 + number))

    with db.writer("run") as writer:
        threads = [threading.Thread(target=add, args=(number,)) for number in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert_holds(db, "run", {f"{t}.{n}": np.full(3000, t * 100 + n) for t in range(3) for n in range(20)})


def test_an_exception_commits_nothing_and_keeps_the_old_snapshot(db, tmp_path):
    db.ingest(sample(0), "run")
    with pytest.raises(ZeroDivisionError), db.writer("run", replace=True) as writer:
        writer.add("a", np.ones(3))
        raise ZeroDivisionError
    assert_holds(db, "run", sample(0))
    assert_tidy(tmp_path / "store", ["run"])
    with pytest.raises(tql.TensorQLError, match="not open"):
        writer.add("b", np.ones(3))


@pytest.mark.parametrize(
    ("name", "value", "columns", "message"),
    [
        ("a", 1.0, {}, "already added"),
        (3, 1.0, {}, "name must be text"),
        ("b", "text", {}, "not a tensor"),
        ("b", 1.0, {"step": -1}, "step must be a whole number"),
        ("b", 1.0, {"rank": 0.5}, "rank must be a whole number"),
        ("b", 1.0, {"kind": "weight"}, "unknown kind"),
    ],
)
def test_a_refused_tensor_leaves_the_writer_usable(db, name, value, columns, message):
    with db.writer("run") as writer:
        writer.add("a", np.ones(2))
        with pytest.raises(tql.TensorQLError, match=message):
            writer.add(name, value, **columns)
    assert_holds(db, "run", {"a": np.ones(2)})


def test_a_failure_inside_a_tensor_cannot_be_swallowed(db, tmp_path, monkeypatch):
    with pytest.raises(tql.TensorQLError, match="failed midway"), db.writer("run") as writer:
        writer.add("a", np.ones(2))
        monkeypatch.setattr(ArrayTensor, "read", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            writer.add("b", np.ones(2))
    assert_tidy(tmp_path / "store", [])


def test_unreadable_values_stay_as_unchecked_rows(db):
    with pytest.warns(UserWarning, match="stay unchecked: 'words'") as caught, db.writer("run") as writer:
        writer.add("words", np.array(["a", "b"]))
    assert caught[0].filename == __file__
    assert [row["status"] for row in db.query("diff run run").rows] == ["unchecked"]


def test_refusals_come_before_the_work(db):
    db.execute("ingest $t as taken; let alias = taken", t=sample(0))
    for name, message in (("taken", "already a snapshot"), ("alias", "'let'"), ("", "cannot name")):
        with pytest.raises(tql.TensorQLError, match=message), db.writer(name):
            pytest.fail("the block ran")
    with pytest.raises(tql.TensorQLError, match="no tensor was recorded"), db.writer("taken", replace=True):
        pass
    assert_holds(db, "taken", sample(0))
