"""Unchanged tensors take no more disk, and the snapshots that share them stay whole and independent."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.core.boxes import BLOCK
from tensorql.core.units import MIB


def disk():
    files = {found.st_ino: found for path in Path("tensorql.zarr").rglob("*") if (found := path.stat())}
    return sum(found.st_blocks * 512 for found in files.values())


def model(seed=0, sizes=(3 * BLOCK + 5, 70_000, 9, 2 * BLOCK, 200_001, BLOCK)):
    generator = np.random.default_rng(seed)
    return {f"t{at}": generator.standard_normal(size, np.float32) for at, size in enumerate(sizes)}


def with_plain_zarr(name):
    root = zarr.open_group("tensorql.zarr", mode="r")
    snapshot = root["snapshots/" + root["names/" + name.encode().hex()].attrs["id"]]
    catalog = snapshot["catalog"]
    labels = json.loads(catalog["labels"][:].tobytes())
    for row, tensor in enumerate(json.loads(catalog["name"][:].tobytes())):
        dtype, shape = (labels[column][int(catalog[column][row])] for column in ("dtype", "shape"))
        offset = int(catalog["offset"][row])
        yield tensor, snapshot["values/" + dtype][offset : offset + int(np.prod(shape))].reshape(shape)


def assert_whole(db, name, tensors):
    db.execute(f"verify {name}")
    assert db.query(f"diff {name} $t expect bitwise", t=tensors).passed
    assert (
        db.query(f"stats {name} select digest, l2").rows
        == db.query("stats $t select digest, l2", t=tensors).rows
    )
    assert {key: value.tobytes() for key, value in with_plain_zarr(name)} == {
        key: value.tobytes() for key, value in tensors.items()
    }


def shared_chunks():
    return [path for path in Path("tensorql.zarr").rglob("c.*") if path.stat().st_nlink > 1]


@pytest.mark.parametrize("codec", [None, "zstd"])
@pytest.mark.parametrize("chunk_bytes", [MIB, 32 * MIB])
def test_a_chain_of_snapshots_stays_whole_whatever_is_dropped(codec, chunk_bytes, monkeypatch):
    monkeypatch.setattr("tensorql.store.layout.CHUNK_BYTES", chunk_bytes)
    db, chance, tensors, kept, n_linked = tql.connect(), random.Random(0), model(), {}, 0
    for step in range(6):
        changed = chance.choice(list(tensors))
        tensors = tensors | {
            changed: tensors[changed].copy(),
            f"new{step}": np.full(chance.randint(1, 9), step),
        }
        tensors[changed][-1] += 1  # The first block stays as it was.
        db.ingest(tensors, f"s{step}", codec=codec)
        kept[f"s{step}"] = tensors
        n_linked += bool(shared_chunks())
        if step % 2:
            db.execute(f"drop {(dropped := chance.choice(list(kept)))}; vacuum")
            del kept[dropped]
    assert n_linked == 5
    for name, tensors in kept.items():
        assert_whole(db, name, tensors)


def test_a_second_snapshot_adds_only_what_changed():
    db, first = tql.connect(), model()
    db.ingest(first, "first")
    before, second = disk(), {f"module.{name}": values for name, values in first.items()}
    second["module.t1"] = -first["t1"]
    assert "unchanged" in str(db.ingest(second, "second"))
    assert disk() - before < first["t1"].nbytes + MIB / 4
    assert db.query("drop first").rows[0]["nbytes"] < MIB / 4
    assert_whole(db, "second", second)
    db.ingest(second, "second", replace=True)
    assert_whole(db, "second", second)
    db.execute("drop second")
    assert disk() < MIB / 4


def test_a_series_holds_a_frozen_tensor_once():
    db, frozen = tql.connect(), model()
    for step in range(5):
        save_file(frozen | {"t1": frozen["t1"] + step}, f"ckpt-{step}.safetensors")
    db.execute("ingest 'ckpt-{step}.safetensors' as run; verify run")
    once = sum(values.nbytes for values in frozen.values())
    assert disk() < once + 4 * frozen["t1"].nbytes + MIB / 4
    assert db.query("diff run 'ckpt-{step}.safetensors' expect bitwise").passed
    with db.writer("written") as writer:
        for step in range(5):
            for name, values in (frozen | {"t1": frozen["t1"] + step}).items():
                writer.add(name, values, step=step)
        writer.add("late", late := np.append(frozen["t0"][:-1], np.float32("nan")), step=0)
    assert disk() < 2 * (once + 4 * frozen["t1"].nbytes) + late.nbytes + MIB / 2
    db.execute("verify written")
    assert db.query("diff run written allow extra expect bitwise").passed
    assert db.query("stats written having n_nan > 0").rows[0]["name"] == "late"


def test_damage_is_reported_by_every_sharer_and_never_inherited():
    db, tensors = tql.connect(), model()
    db.ingest(tensors, "first")
    db.ingest(tensors, "second")
    with open(shared_chunks()[0], "r+b") as file:
        file.seek(4 * BLOCK + 1)
        file.write(b"bad")
    for name in ("first", "second"):
        with pytest.raises(tql.TensorQLError, match=f"'{name}'.*altered"):
            tql.connect().execute(f"verify {name}")
    db.ingest(tensors, "second", replace=True)
    assert_whole(tql.connect(), "second", tensors)


def test_a_writer_killed_after_linking_leaves_the_older_snapshot_whole():
    db, tensors = tql.connect(), model()
    save_file(tensors, "first.safetensors")
    db.ingest("first.safetensors", "first")
    before = disk()
    save_file(tensors | {"t1": -tensors["t1"]}, "next.safetensors")
    killed = (
        "import os, tensorql; from tensorql.store.transaction import Transaction\n"
        "Transaction.commit = lambda *_: os.kill(os.getpid(), 9)\n"
        "tensorql.connect().ingest('next.safetensors', 'first', replace=True)"
    )
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -9
    assert shared_chunks()
    assert db.query("vacuum").rows[0]["removed"] == 1
    assert not shared_chunks() and disk() == before
    assert_whole(db, "first", tensors)


def test_a_copy_without_hard_links_is_whole():
    db, tensors = tql.connect(), model()
    db.ingest(tensors, "first")
    db.ingest(changed := tensors | {"t3": -tensors["t3"]}, "second")
    os.rename("tensorql.zarr", "original")
    shutil.copytree("original", "tensorql.zarr")
    assert_whole(tql.connect(), "second", changed)
