"""`vacuum` removes every dead value, and changes nothing else that a user can see."""

import errno
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.stores import (
    assert_holds,
    assert_tidy,
    chunk_bytes,
    contents,
    group_of,
    holders,
    names_in,
    read_with_zarr,
)

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.units import MIB
from tensorql.io.atomic import Draft
from tensorql.store import layout, transaction
from tensorql.store.leases import Pins
from tensorql.store.names import read_record
from tensorql.store.reader import Manifest
from tensorql.store.store import Store

STORE = Path("tensorql.zarr")


def noise(seed, size, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(size).astype(dtype)


FROZEN, SECRET = noise(0, 2 * BLOCK + 7), noise(1, BLOCK // 2)
X = {"frozen": FROZEN, "tail": noise(2, BLOCK), "ids": np.arange(5), "empty": np.zeros(0, np.float32)}
Y = {"renamed": FROZEN, "head": noise(3, 40)}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def db():
    """`x` and `y` share a chunk, in which a dropped tensor lies between two live ones."""
    db = tql.connect()
    db.ingest({"frozen": FROZEN, "secret": SECRET, "tail": X["tail"]}, "gone")
    db.ingest(X, "x")
    db.ingest(Y, "y")
    db.execute("drop gone")
    assert len(holders(STORE, SECRET)) == 2
    return db


def vacuum(db):
    return str(db.query("vacuum")).strip()


def assert_whole(db, live):
    assert names_in(db) == sorted(live)
    assert_tidy(STORE, live)
    for name, tensors in live.items():
        db.execute("verify $name", name=name)
        assert_holds(db, name, tensors)
        assert all(np.array_equal(read_with_zarr(STORE, name, key), tensors[key]) for key in tensors)


def assert_settled(db):
    before = contents(STORE)
    assert vacuum(db) == "nothing to clear"
    assert contents(STORE) == before


def distinct_bytes(live):
    return sum(
        {id(values): values.nbytes for tensors in live.values() for values in tensors.values()}.values()
    )


def test_dead_values_go_and_the_sharing_stays(db):
    listed = db.query("show snapshots").rows
    assert vacuum(db).startswith("rewrote 2 snapshots; freed")
    assert holders(STORE, SECRET) == []
    assert chunk_bytes(STORE) == distinct_bytes({"x": X, "y": Y})
    assert db.query("show snapshots").rows == listed
    assert_whole(db, {"x": X, "y": Y})
    assert_settled(db)


def test_drop_and_replace_say_what_waits():
    db = tql.connect()
    db.ingest({"frozen": FROZEN, "secret": SECRET, "tail": X["tail"]}, "a")
    db.ingest(X, "b")
    db.ingest(X, "c")
    assert str(db.query("drop a")).endswith("256.0 KiB of its values stay in shared chunks until a vacuum")
    assert "vacuum" not in str(db.query("drop c"))
    replaced = str(db.ingest(Y, "b", replace=True))
    assert replaced.endswith("512.0 KiB of the replaced values stay in shared chunks until a vacuum")
    assert "vacuum" not in str(db.query("drop b"))


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize(("seed", "longest"), [(0, 32 * MIB), (1, 2 * MIB), (2, MIB)])
def test_any_history_leaves_only_live_values(monkeypatch, codec, seed, longest):
    monkeypatch.setattr(layout, "CHUNK_BYTES", longest)
    db, chance, live, made = tql.connect(), random.Random(seed), {}, []

    def fresh():
        size = chance.choice([11, 40_000, BLOCK, BLOCK + 1, 2 * BLOCK + 99])
        made.append(noise(len(made), size, chance.choice([np.float32, np.float32, np.float16])))
        return made[-1]

    tensors = {f"t{at}": fresh() for at in range(9)}
    n_rewrites = 0
    for step in range(9):
        tensors = tensors | {chance.choice(list(tensors)): fresh()}
        name = chance.choice("abc")
        db.ingest(tensors, name, replace=True, codec=codec)
        live[name] = tensors
        if step % 3 == 2:
            n_rewrites += "rewrote" in vacuum(db)
            kept = {id(values) for held in live.values() for values in held.values()}
            assert [values for values in made if id(values) not in kept and holders(STORE, values)] == []
            assert_settled(db)
    assert n_rewrites
    assert_whole(db, live)


def test_a_long_chain_of_replaces_takes_the_space_of_its_last_link():
    db, layers = tql.connect(), {}
    for step in range(12):
        layers |= {f"layer{at}": noise(100 * step + at, 50_000) for at in range(step, 12)}
        db.ingest(layers, "latest", replace=True)
    assert chunk_bytes(STORE) > 3 * 12 * 200_000
    vacuum(db)
    assert chunk_bytes(STORE) == 12 * 200_000
    assert_whole(db, {"latest": layers})


def test_padding_and_dead_zeros_are_freed_too():
    db = tql.connect()
    db.ingest({"frozen": FROZEN, "zeros": np.zeros(BLOCK, np.float32)}, "gone")
    live = {f"s{step}": {"frozen": FROZEN, "head": noise(step + 9, 100)} for step in range(5)}
    for name, tensors in live.items():
        db.ingest(tensors, name)
    db.execute("drop gone; vacuum")
    assert chunk_bytes(STORE) == distinct_bytes(live)
    assert_whole(db, live)


def test_only_the_chunks_with_dead_values_are_written(monkeypatch):
    monkeypatch.setattr(layout, "CHUNK_BYTES", MIB)
    db, large = tql.connect(), noise(4, 16 * BLOCK - 50)
    db.ingest({"large": large, "secret": SECRET[:50]}, "x")
    db.ingest({"large": large}, "x", replace=True)

    def inodes():
        return [(group_of(STORE, "x") / f"values/float32/c.{number}").stat().st_ino for number in range(8)]

    before = inodes()
    vacuum(db)
    assert [old == new for old, new in zip(before, inodes())] == [True] * 7 + [False]
    assert holders(STORE, SECRET) == []
    assert_whole(db, {"x": {"large": large}})


def test_a_series_keeps_its_repeats_columns_and_unknown_labels(monkeypatch):
    encode = transaction.encode_catalog

    def of_a_later_version(catalog, offset, first_block, notes):
        return encode(catalog, offset, first_block, {**notes, "later": ["note"]}) | {"more": offset + 1}

    def columns():
        folder = Store(str(STORE))._folder
        found = Manifest.read(folder, read_record(folder, "run"), Pins()).columns()
        return {key: column.tobytes() for key, column in found.items() if key != "offset"}

    monkeypatch.setattr(transaction, "encode_catalog", of_a_later_version)
    db = tql.connect()
    for step in range(3):
        np.savez(f"{step}.npz", frozen=FROZEN, head=noise(step + 9, 9))
    db.ingest({"secret": SECRET, "frozen": FROZEN}, "gone")
    db.execute("ingest '{step}.npz' as run; drop gone")
    before = columns()
    assert "rewrote 1" in vacuum(db)
    assert columns() == before and "more" in before and b"later" in before["labels"]
    assert chunk_bytes(STORE) == FROZEN.nbytes + 3 * 36
    assert db.query("diff run '{step}.npz' expect bitwise").passed


def test_a_replay_still_knows_its_reference():
    db = tql.connect()
    with db.writer("trace") as writer:
        for name, values in {"frozen": FROZEN, "secret": SECRET, "tail": X["tail"]}.items():
            writer.add(name, values)
    db.execute("ingest trace as ref where name != 'secret'")
    with db.writer("port", replay="ref") as writer:
        writer.tap("tail", X["tail"] + 1)
    before = group_of(STORE, "ref")
    db.execute("drop trace; vacuum")
    assert group_of(STORE, "ref") != before
    assert tql.connect().query("diff ref port").summary["replayed"]


@pytest.mark.parametrize("part", ["values/int64/c.0", "catalog/name/c.0", "blocks/c.0.0", "blocks/zarr.json"])
def test_a_damaged_snapshot_is_left_as_it_is(db, part):
    group = group_of(STORE, "x")
    with open(group / part, "r+b") as file:
        file.write(b"bad")
    before = contents(group)
    assert "left x alone, because snapshot 'x' is damaged" in vacuum(db)
    assert (group_of(STORE, "x"), contents(group)) == (group, before)
    assert [path.is_relative_to(group) for path in holders(STORE, SECRET)] == [True]
    assert_holds(db, "y", Y)
    assert "rewrote" not in vacuum(db)


@pytest.mark.parametrize("moment", ["before the check", "after the check"])
@pytest.mark.parametrize("script", ["drop x", "ingest $new as x replace", "drop x; ingest $new as x"])
def test_a_rewrite_yields_to_a_drop_or_a_replace(db, monkeypatch, script, moment):
    new, scripts = {"new": noise(5, 9)}, [script]
    method = "__init__" if moment == "before the check" else "publish"
    original = getattr(Draft, method)

    def after_another_change(draft, *arguments, **options):
        if scripts and "/names/" in (arguments[0] if arguments else draft.target):
            tql.connect().execute(scripts.pop(), new=new)
        return original(draft, *arguments, **options)

    monkeypatch.setattr(Draft, method, after_another_change)
    vacuum(db)
    assert not scripts
    assert holders(STORE, SECRET) == []
    assert_whole(db, {"y": Y} if script == "drop x" else {"x": new, "y": Y})


def test_a_rewrite_waits_for_a_replace_that_is_under_way(db, monkeypatch):
    monkeypatch.setattr("tensorql.store.swap._ATTEMPTS", 1)
    monkeypatch.setattr("tensorql.store.compaction._ROUNDS", 1)
    new, publish, said = {"new": noise(5, 9)}, Draft.publish, []

    def after_a_vacuum(draft, **options):
        if "/names/" in draft.target:
            monkeypatch.setattr(Draft, "publish", publish)
            said.append(vacuum(tql.connect()))
        return publish(draft, **options)

    monkeypatch.setattr(Draft, "publish", after_a_vacuum)
    db.ingest(new, "x", replace=True)
    assert "wait for a later vacuum" in said[0]
    assert_whole(db, {"x": new, "y": Y})


def test_handles_of_this_process_follow_the_values(db):
    handle = db["x"]
    db.execute("let view = x | rename 'tail' to 'end'")
    db.execute("vacuum; drop y; vacuum")
    assert holders(STORE, SECRET) == []
    assert all(np.array_equal(np.asarray(handle[name]), X[name]) for name in X)
    changed = {"frozen": FROZEN, "end": X["tail"] * 2, "ids": X["ids"], "empty": X["empty"]}
    rows = db.query("diff view $t having status = 'differs' select name, rel_l2", t=changed).rows
    assert rows == [{"name": "end", "rel_l2": pytest.approx(1)}]
    db.ingest(Y, "x", replace=True)
    with pytest.raises(tql.TensorQLError, match="dropped or replaced"):
        np.asarray(handle["ids"])


def test_a_reader_in_another_process_keeps_the_old_snapshot(db):
    program = "import numpy, tensorql; x = tensorql.connect()['x']; print(flush=True); input()\n"
    program += "print(numpy.asarray(x['tail'])[-1].item())"
    old = group_of(STORE, "x")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as reader:
        reader.stdout.readline()
        assert "kept 1 that may still be in use" in vacuum(db)
        assert [path.is_relative_to(old) for path in holders(STORE, SECRET)] == [True]
        assert float(reader.communicate("\n")[0]) == X["tail"][-1]
    assert vacuum(db).startswith("cleared 1 unnamed snapshot")
    assert holders(STORE, SECRET) == []


def refusing_links(monkeypatch, code, allowed=0):
    link, calls = os.link, iter(range(allowed))

    def refusing(source, target):
        if next(calls, None) is None:
            raise OSError(code, os.strerror(code))
        link(source, target)

    monkeypatch.setattr(os, "link", refusing)


@pytest.mark.parametrize("code", ["EPERM", "EOPNOTSUPP", "ENOSYS", "EXDEV", "EINVAL", "EACCES", "EMLINK"])
def test_an_ingest_that_cannot_link_writes_its_own_values_only(monkeypatch, code):
    monkeypatch.setattr(layout, "CHUNK_BYTES", MIB)
    db = tql.connect()
    db.ingest(first := {"frozen": FROZEN, "secret": SECRET}, "first")
    refusing_links(monkeypatch, getattr(errno, code), allowed=code == "EMLINK")
    assert "no more space" not in str(db.ingest(Y, "y"))
    assert len(holders(STORE, SECRET)) == 1
    assert_whole(db, {"first": first, "y": Y})


@pytest.mark.parametrize("is_copy", [False, True])
def test_dead_values_go_where_links_cannot_be_made(db, monkeypatch, is_copy):
    if is_copy:
        shutil.copytree(STORE.rename("original"), STORE)
    refusing_links(monkeypatch, errno.EOPNOTSUPP)
    vacuum(db)
    assert holders(STORE, SECRET) == []
    assert [len(holders(STORE, values)) for values in (FROZEN, X["tail"], Y["head"])] == [2, 1, 1]
    assert_whole(db, {"x": X, "y": Y})
    assert_settled(db)
