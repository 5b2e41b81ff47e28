import os
import resource
import shutil
import signal
import subprocess
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from support import forking
from support.stores import assert_holds, assert_tidy, chunk_bytes, group_of, holders, names_in, record_path

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.store import layout

pytestmark = pytest.mark.heavy

KEPT, OLD = {"k": np.arange(9, dtype=np.float16)}, {"o": np.arange(5, dtype=np.int8)}
NEW = {"a": np.ones(9, np.int16), "b": np.arange(BLOCK + 9).astype(np.int16), "c": np.ones(3, bool)}


@pytest.fixture(autouse=True)
def one_block_to_a_chunk(monkeypatch):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 2 * BLOCK)


def write_by_hand(db):
    with db.writer("x", replace=True) as writer:
        for name, values in NEW.items():
            writer.add(name, values)


def running(script):
    return lambda db: db.execute(script, new=NEW)


# What runs, and what `x` is before and after it.
OPERATIONS = {
    "first ingest": (running("ingest $new as x"), None, NEW),
    "replace": (running("ingest $new as x replace with codec='zstd'"), OLD, NEW),
    "writer": (write_by_hand, OLD, NEW),
    "drop": (running("drop x"), OLD, None),
    "vacuum": (running("vacuum"), OLD, OLD),
}


def prepare(store, operation):
    """Returns the snapshots that the operation must leave alone."""
    warm = tql.connect(store.with_name("warm"))
    warm.execute("ingest $new as x with codec='zstd'", new=NEW)  # So that no child has imports to do.
    if operation == "first ingest":
        store.mkdir()
        return {}
    db = tql.connect(store, workers=1)
    db.execute("ingest $kept as kept; ingest $old as x", kept=KEPT, old=OLD)
    if operation == "vacuum":
        assert forking.interrupted(lambda: db.ingest(NEW, "dead"), 75, "kill") == forking.KILLED
    return {"kept": KEPT}


def check_recovery(store, others, allowed):
    db = tql.connect(store, workers=1)
    visible = names_in(db)
    held = set(db["x"]) if "x" in visible else None
    matching = [state for state in allowed if (state and set(state)) == held]
    assert matching, f"x holds {held}"
    expected = {**others, "x": matching[0]} if held else others
    assert visible == sorted(expected)
    db.execute("vacuum")
    assert_tidy(store, visible)
    for name, tensors in expected.items():
        db.execute("verify $name", name=name)
        assert_holds(db, name, tensors)


@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_fault_at_every_write_loses_nothing(tmp_path, monkeypatch, operation, fault):
    # A killed process loses nothing that it wrote, so real syncs would only slow this down.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    action, before, after = OPERATIONS[operation]
    template, store = tmp_path / "template", tmp_path / "store"
    others = prepare(template, operation)
    # Every write of the statements is a kill point, over 300 in all. The other cases take every third.
    for step in count(0, 1 if fault == "kill" and operation != "writer" else 3):
        shutil.copytree(template, store)
        outcome = forking.interrupted(lambda: action(tql.connect(store, workers=1)), step, fault)
        finished = outcome in (forking.DONE, forking.NEVER_REACHED)
        assert finished or outcome == (forking.KILLED if fault == "kill" else forking.REFUSED), step
        check_recovery(store, others, [after] if finished else [before, after])
        shutil.rmtree(store)
        if outcome == forking.NEVER_REACHED:
            break
    assert step >= (130 if after is NEW else 20)


# Every write is a kill point, in one of three cases. A full disk takes every third.
@pytest.mark.parametrize(("fault", "start"), [("kill", 0), ("kill", 1), ("kill", 2), ("full", 0)])
def test_a_fault_while_shared_chunks_are_rewritten_loses_no_value_and_no_sharing(
    tmp_path, monkeypatch, fault, start
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(layout, "CHUNK_BYTES", 8 * BLOCK)
    rng = np.random.default_rng(0)
    frozen, secret, first, second = (rng.random(size, np.float32) for size in (4 * BLOCK - 99, 81, 9, 9))
    live = {"x": {"frozen": frozen, "head": first}, "y": {"frozen": frozen, "head": second}}
    template, store = tmp_path / "template", tmp_path / "store"
    with closing(tql.connect(template, workers=1)) as db:
        for name, tensors in {"gone": {"frozen": frozen, "secret": secret}, **live}.items():
            db.ingest(tensors, name)
        db.execute("drop gone")
    assert len(holders(template, secret)) == 2
    for step in count(start, 3):
        subprocess.run(["cp", "-a", template, store], check=True)  # It keeps the hard links.
        outcome = forking.interrupted(lambda: tql.connect(store, workers=1).execute("vacuum"), step, fault)
        finished = outcome in (forking.DONE, forking.NEVER_REACHED)
        assert finished or outcome == (forking.KILLED if fault == "kill" else forking.REFUSED), step
        with closing(tql.connect(store, workers=1)) as db:
            assert_holds(db, "x", live["x"])
            assert_holds(db, "y", live["y"])
        check_recovery(store, {"y": live["y"]}, [live["x"]])
        assert holders(store, secret) == [], step
        assert chunk_bytes(store) <= 1.1 * frozen.nbytes, step
        shutil.rmtree(store)
        if outcome == forking.NEVER_REACHED:
            break
    assert step >= 250


def test_a_real_write_error_names_the_store_and_frees_the_space(tmp_path):
    db = tql.connect(tmp_path / "store")
    db.ingest(OLD, "x")

    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK, BLOCK))
        with pytest.raises(tql.TensorQLError, match="cannot write to the store .*File too large"):
            db.execute("ingest $new as x replace", new=NEW)

    assert forking.finish(forking.start(limited)) == forking.DONE
    assert_holds(db, "x", OLD)
    assert_tidy(tmp_path / "store", ["x"])


@pytest.mark.parametrize("operation", ["first ingest", "replace", "writer"])
def test_everything_is_on_disk_before_the_name_is(tmp_path, monkeypatch, operation):
    store, synced = tmp_path / "new" / "store", []
    record = record_path(store, "x")
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, record.exists())))
    OPERATIONS[operation][0](tql.connect(store))
    group = group_of(store, "x")
    before = [
        record,
        group,
        *group.rglob("*"),
        group.parent,
        store / "zarr.json",
        store,
        store.parent,
        tmp_path,
    ]
    assert [path for path in before if (path.stat().st_ino, False) not in synced] == []
    assert [path for path in record.parents[:2] if (path.stat().st_ino, True) not in synced] == []


@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize("name", ["out.safetensors", "out.npz", "out.zarr"])
def test_a_fault_during_an_export_leaves_the_old_file_or_the_new(tmp_path, monkeypatch, name, fault):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    db, path = tql.connect(tmp_path / "store", workers=1), tmp_path / "exports" / name
    db.execute("ingest $new as x; export $old to $path", new=NEW, old=OLD, path=path)
    for step in count():
        outcome = forking.interrupted(lambda: db.execute("export x to $path", path=path), step, fault)
        finished = outcome in (forking.DONE, forking.NEVER_REACHED)
        assert finished or outcome == (forking.KILLED if fault == "kill" else forking.REFUSED), step
        allowed = [NEW] if finished else [OLD, NEW]
        assert any(tql.diff(state, path, expect="bitwise").passed for state in allowed), step
        db.execute("export $old to $path", old=OLD, path=path)
        assert os.listdir(path.parent) == [name]
        if outcome == forking.NEVER_REACHED:
            break
    assert step >= 5
    db.execute("verify x")
