import fcntl
import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from support import forking
from support.stores import assert_holds, assert_tidy, contents, group_of, names_in, sample

import tensorql as tql
from tensorql.store import leases as locks


def filled(value):
    return {name: np.full(5000, value, dtype) for name, dtype in (("a", np.float32), ("b", np.int32))}


def in_another_process(store, script, **parameters):
    def run():
        tql.connect(store).execute(script, **parameters)

    return forking.start(run)


def test_of_many_writers_of_one_name_in_a_new_store_exactly_one_wins(tmp_path):
    tql.connect(tmp_path / "warm").ingest(filled(0), "x")
    for round_ in range(5):
        store = tmp_path / f"store{round_}"
        pids = [in_another_process(store, "ingest $t as x", t=filled(n)) for n in range(4)]
        outcomes = [forking.finish(pid) for pid in pids]
        assert sorted(outcomes) == [forking.DONE] + [forking.REFUSED] * 3
        assert_holds(tql.connect(store), "x", filled(outcomes.index(forking.DONE)))
        assert_tidy(store, ["x"])


def test_the_later_of_two_open_writers_loses(tmp_path):
    db = tql.connect(tmp_path / "store")
    with pytest.raises(tql.TensorQLError, match="already a snapshot named 'x'"), db.writer("x") as writer:
        writer.add("late", np.ones(2))
        db.ingest(filled(1), "x")
    assert_holds(db, "x", filled(1))
    assert_tidy(tmp_path / "store", ["x"])


def test_writers_readers_and_vacuums_at_once(tmp_path):
    store = tmp_path / "store"
    db = tql.connect(store)
    db.execute("ingest $t as shared; set shortcuts = false; stats shared", t=filled(0))
    deadline = time.monotonic() + 2

    def repeat(step):
        def loop():
            own, turn = tql.connect(store), 0
            while turn < 3 or time.monotonic() < deadline:
                try:
                    step(own, turn := turn + 1)
                except tql.TensorQLError as error:
                    raise AssertionError(error) from error

        return forking.start(loop)

    def read(own, turn):
        rows = own.execute("set shortcuts = false; stats shared")[-1].rows
        assert len(rows) == 2
        assert len({row[column] for row in rows for column in ("min", "max")}) == 1

    pids = [
        repeat(lambda own, turn: own.execute("ingest $t as shared replace", t=filled(turn))),
        repeat(lambda own, turn: own.execute("ingest $t as shared replace", t=filled(-turn))),
        repeat(lambda own, turn: own.execute("ingest $t as own; verify own; drop own", t=filled(turn))),
        repeat(lambda own, turn: own.execute("vacuum")),
        repeat(read),
    ]
    assert [forking.finish(pid) for pid in pids] == [forking.DONE] * len(pids)
    db.close()
    tql.connect(store).execute("vacuum; verify shared")
    assert_tidy(store, ["shared"])


def test_vacuum_spares_an_ingest_in_progress_until_its_process_dies(tmp_path):
    store, (reader, writer) = tmp_path / "store", os.pipe()

    def write_for_ever():
        with tql.connect(store).writer("x") as draft:
            draft.add("a", np.ones(1000))
            os.write(writer, b"!")
            time.sleep(60)

    pid = forking.start(write_for_ever)
    os.close(writer)
    try:
        assert os.read(reader, 1) == b"!"
        db, before = tql.connect(store), contents(store)
        assert db.query("vacuum").rows == [{"removed": 0, "nbytes": 0, "in_use": 1}]
        assert (names_in(db), contents(store)) == ([], before)
    finally:
        os.close(reader)
        os.kill(pid, signal.SIGKILL)
        forking.finish(pid)
    assert db.query("vacuum").rows[0]["removed"] == 1
    assert_tidy(store, [])


def test_the_lease_of_another_host_is_respected_until_it_expires(tmp_path):
    store = tmp_path / "store"
    db = tql.connect(store)
    db.ingest(filled(0), "x")
    lease, chunk = store / f"snapshots/{'c' * 32}.lease", store / f"snapshots/{'c' * 32}/blocks/c.0.0"
    chunk.parent.mkdir(parents=True)
    chunk.write_bytes(b"12345")
    lease.write_text("elsewhere\n")
    assert db.query("vacuum").rows == [{"removed": 0, "nbytes": 0, "in_use": 1}]
    os.utime(lease, (0, time.time() - locks.LEASE_SECONDS - 1))
    assert db.query("vacuum").rows == [{"removed": 1, "nbytes": 5, "in_use": 0}]
    assert_tidy(store, ["x"])


def test_a_writer_renews_its_lease_and_does_not_commit_without_it(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.01)
    db = tql.connect(tmp_path / "store")
    with pytest.raises(tql.TensorQLError, match="a vacuum cleared its files"), db.writer("x") as writer:
        writer.add("a", np.ones(3))
        [lease] = (tmp_path / "store/snapshots").glob("*.lease")
        os.utime(lease, (0, 0))
        deadline = time.monotonic() + 20
        while lease.stat().st_mtime == 0:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        lease.unlink()
    assert_tidy(tmp_path / "store", [])


def test_a_reader_outlives_a_drop_by_another_process(tmp_path):
    store, (reader, writer) = tmp_path / "store", os.pipe()
    db = tql.connect(store)
    db.ingest(sample(0), "x")

    def drop_when_told():  # Forked before the snapshot is open, or it would share this process's lock.
        os.read(reader, 1)
        assert tql.connect(store).query("drop x").rows[0]["nbytes"] == 0
        assert tql.connect(store).query("vacuum").rows[0]["in_use"] == 1

    pid = forking.start(drop_when_told)
    try:
        snapshot = db["x"]
    finally:
        os.write(writer, b"!")
    assert forking.finish(pid) == forking.DONE
    assert names_in(db) == []
    assert np.array_equal(snapshot["weight"], sample(0)["weight"])
    db.execute("vacuum")
    assert_tidy(store, [])
    with pytest.raises(tql.TensorQLError, match="'x' was dropped or replaced while it was in use"):
        np.asarray(snapshot["ids"])


def test_a_read_only_store_can_be_queried():
    def use(db):
        db.execute("verify a; show snapshots")
        assert db.query("diff a b").summary["differs"] == 2

    def as_another_user():
        if os.geteuid() == 0:  # Nothing is read-only to root.
            os.seteuid(65534)
        use(db := tql.connect(store))
        for script in ("ingest a as c", "drop a"):
            with pytest.raises(tql.TensorQLError, match="cannot write to the store .* Permission denied"):
                db.execute(script)

    with tempfile.TemporaryDirectory() as folder:  # Other users cannot enter pytest's folders.
        store = Path(folder, "store")
        tql.connect(store).execute("ingest $a as a; ingest $b as b", a=filled(1), b=filled(2))
        use(tql.connect(store))  # Imports everything while it can still be read.
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        before = contents(store)
        assert forking.finish(forking.start(as_another_user)) == forking.DONE
        assert contents(store) == before


def test_a_snapshot_that_is_being_deleted_is_passed_over_for_its_successor(tmp_path, monkeypatch):
    store, pin = tmp_path / "store", locks.Pins.pin
    db = tql.connect(store)
    db.ingest(filled(1), "x")

    def replace_just_before(*arguments):
        monkeypatch.setattr(locks.Pins, "pin", pin)
        fcntl.flock(manifest, fcntl.LOCK_EX)
        db.ingest(filled(2), "x", replace=True)
        return pin(*arguments)

    with open(group_of(store, "x") / "zarr.json") as manifest:
        monkeypatch.setattr(locks.Pins, "pin", replace_just_before)
        assert_holds(db, "x", filled(2))
