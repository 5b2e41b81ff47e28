import errno
import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.stores import assert_holds, assert_tidy, contents, files_under, group_of, names_in, sample

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.units import MIB
from tensorql.store.writer import WriteChunk

ONE = {"a": np.ones(3, np.float32)}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def db(store):
    return tql.connect(store)


def test_only_an_ingest_creates_the_store(db, store):
    db.execute("show snapshots; vacuum; diff $t $t; explain ingest $t as x", t=ONE)
    for mistake in ("ingest 'absent.npy' as x", "drop x", "verify x", "ingest $t as x with codec='lz4'"):
        with pytest.raises(tql.TensorQLError):
            db.execute(mistake, t=ONE)
    assert not store.exists()


def test_show_snapshots(db, tmp_path):
    save_file(ONE, tmp_path / "one.safetensors")
    db.execute("ingest $p as b with codec='zstd'; ingest $t as a", p=tmp_path / "one.safetensors", t=ONE)
    rows = db.query("show snapshots").rows
    assert [(r["name"], r["tensors"], r["nbytes"], r["codec"], r["source"]) for r in rows] == [
        ("a", 1, 12, None, "a Python dict"),
        ("b", 1, 12, "zstd", str(tmp_path / "one.safetensors")),
    ]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("ingest $t as x", "already a snapshot named 'x'"),
        ("ingest $t as x replace where name='b'", "selects no tensor"),
        ("ingest $none as x replace", "holds no tensor"),
        ("ingest $t as y with codec='lz4'", "unknown codec"),
        ("ingest $t as y with codek='zstd'", "did you mean 'codec'"),
        ("ingest $t as y limit 1", "does not take 'limit'"),
        (f"ingest $t as {'y' * 121}", "cannot name a snapshot"),
        ("let y = x; ingest $t as y", "named by 'let'"),
        ("let y = x; verify y", "only an ingested snapshot"),
        ("drop xx", "did you mean 'x'"),
    ],
)
def test_a_mistake_leaves_the_store_as_it_was(db, store, script, message):
    db.ingest(ONE, "x")
    before = contents(store)
    with pytest.raises(tql.TensorQLError, match=message):
        db.execute(script, t=ONE, none={})
    assert contents(store) == before


def test_names_never_become_paths(db, store, tmp_path):
    names = ["../up", "/abs", "Ref", "ref", "zarr.json", "é 😀", "."]
    for number, name in enumerate(names):
        db.ingest({"../../t": np.array(number)}, name)
    assert names_in(db) == sorted(names)
    assert [db.query("stats $n", n=name).rows[0]["max"] for name in names] == list(range(len(names)))
    assert os.listdir(tmp_path) == ["store"]
    assert_tidy(store, names)


def test_replace_and_drop_free_the_space_at_once(db, store):
    db.ingest(sample(0), "x")
    assert len(db.query("stats x").rows) == 4
    db.execute("ingest $t as x replace where name != 'ids'", t=sample(1))
    assert [row["status"] for row in db.query("diff x $t", t=sample(1)).rows] == [*["equal"] * 3, "extra"]
    assert_tidy(store, ["x"])
    size = sum(path.stat().st_size for path in files_under(group_of(store, "x")))
    assert db.query("drop x").rows == [{"name": "x", "nbytes": size}]
    assert_tidy(store, [])


def test_dropping_a_let_touches_no_file(db):
    db.execute("ingest $t as x; let y = x; drop y", t=ONE)
    assert_holds(db, "x", ONE)
    with pytest.raises(tql.TensorQLError, match="unknown snapshot 'y'"):
        db.query("list y")


def test_stored_digests_and_statistics_spare_the_reading(db):
    ref = {f"w{n}": np.random.default_rng(n).standard_normal(4 * BLOCK, np.float32) for n in range(4)}
    act = {**ref, "w2": ref["w2"].copy()}
    act["w2"][-1] += 1
    db.execute("ingest $r as ref; ingest $r as same; ingest $a as act", r=ref, a=act)
    assert db.query("stats ref").summary["bytes_read"] == 0
    assert db.query("diff ref same").summary["bytes_read"] == 0
    result = db.query("diff ref act")
    assert [row["status"] for row in result.rows] == ["equal", "equal", "differs", "equal"]
    assert result.summary["bytes_read"] == MIB
    assert db.query("verify ref").summary["bytes_read"] == 8 * MIB


@pytest.mark.parametrize("trouble", ["rewrite", "interrupt"])
def test_an_ingest_that_fails_midway_leaves_nothing(db, store, tmp_path, monkeypatch, trouble):
    db.ingest(ONE, "x")
    before, path, run = contents(store), tmp_path / "in.npy", WriteChunk.run
    np.save(path, np.zeros(100))

    def troubled(task):
        records = run(task)
        if trouble == "interrupt":
            raise KeyboardInterrupt
        np.save(path, np.ones(101))
        return records

    monkeypatch.setattr(WriteChunk, "run", troubled)
    with pytest.raises(KeyboardInterrupt if trouble == "interrupt" else tql.TensorQLError):
        db.execute("ingest $p as x replace", p=path)
    assert contents(store) == before


@pytest.mark.parametrize("occupant", ["notes.txt", "zarr.json", "snapshots/" + "a" * 32 + "/zarr.json"])
@pytest.mark.parametrize("script", ["ingest $t as x", "vacuum", "drop x", "show snapshots"])
def test_a_folder_that_is_not_a_store_is_never_taken_over(db, store, occupant, script):
    (store / occupant).parent.mkdir(parents=True)
    (store / occupant).write_text('{"zarr_format": 3, "node_type": "group", "attributes": {}}')
    before = contents(store)
    with pytest.raises(tql.TensorQLError, match="is not a TensorQL store"):
        db.execute(script, t=ONE)
    assert contents(store) == before


def test_an_empty_folder_becomes_a_store_and_a_file_does_not(db, store, tmp_path):
    store.mkdir()
    db.ingest(ONE, "x")
    assert_holds(db, "x", ONE)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(tql.TensorQLError, match="Not a directory"):
        tql.connect(tmp_path / "file").ingest(ONE, "x")
    assert (tmp_path / "file").read_text() == "mine"


def test_drop_and_vacuum_delete_only_what_tensorql_wrote(db, store, tmp_path):
    db.ingest(ONE, "x")
    group, outside = group_of(store, "x"), tmp_path / "outside"
    theirs = [
        store / "README",
        store / "snapshots/mine/zarr.json",
        store / "names" / b"x".hex() / "note",
        group / "note",
        group / "values/float32/c.0.bak",
        outside / "zarr.json",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (store / "snapshots" / ("b" * 32)).symlink_to(outside)
    (group / "values/linked").symlink_to(outside)
    db.execute("drop x; vacuum")
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    assert not (group / "values/float32/c.0").exists()
    db.ingest(ONE, "x")
    assert_holds(db, "x", ONE)


@pytest.mark.parametrize("script", ["list x", "list y", "ingest $t as y", "drop x", "vacuum"])
def test_a_newer_format_is_refused(db, store, script):
    db.ingest(ONE, "x")
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["tensorql"]["format"] = 2
    (store / "zarr.json").write_text(json.dumps(root))
    before = contents(store)
    with pytest.raises(tql.TensorQLError, match="has format 2"):
        db.execute(script, t=ONE)
    assert contents(store) == before


def test_a_store_can_be_moved(db, store, tmp_path):
    db.ingest(sample(0), "x")
    store.rename(tmp_path / "elsewhere é")
    assert_holds(tql.connect(tmp_path / "elsewhere é"), "x", sample(0))


def test_a_file_system_without_hard_links_or_locks(db, store, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "not supported")

    monkeypatch.setattr("os.link", unsupported)
    monkeypatch.setattr("fcntl.flock", unsupported)
    with db.writer("x") as writer:
        writer.add("a", ONE["a"])
        assert db.query("vacuum").rows[0]["in_use"] == 1
    assert_holds(db, "x", ONE)
    db.execute("drop x")
    assert_tidy(store, [])
