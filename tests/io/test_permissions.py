"""Nobody can read a copy who could not read the original."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest
from support.stores import assert_holds, files_under, group_of, holders

import tensorql as tql
from tensorql.io.atomic import replacing

STORE = Path("tensorql.zarr")
SMALL = {"w": np.arange(4.0)}
FROZEN, SECRET = np.random.default_rng(0).random((2, 300_000), np.float32)

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to anyone")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def db():
    return tql.connect()


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def file_modes(folder):
    return {mode_of(path) for path in files_under(folder)}


def stored_modes(name):
    return file_modes(group_of(STORE, name))


def saved(path, mode, tensors=SMALL):
    np.savez(path, **tensors)
    os.chmod(path, mode)
    return path


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
@pytest.mark.parametrize(("script", "path"), [("export $t to $p", "a.npz"), ("stats $t into $p", "a.json")])
def test_a_replaced_file_keeps_its_mode(db, script, path, mode):
    db.execute(script, t=SMALL, p=path)
    assert mode_of(path) == 0o644
    os.chmod(path, mode)
    db.execute(script, t=SMALL, p=path)
    assert mode_of(path) == mode


def test_a_replaced_folder_keeps_its_modes(db):
    db.execute("export $t to 'a.zarr'", t=SMALL)
    os.chmod("a.zarr", 0o750)
    os.chmod("a.zarr/w", 0o700)
    os.chmod("a.zarr/zarr.json", 0o640)
    db.execute("export $t to 'a.zarr'", t=SMALL)
    assert (mode_of("a.zarr"), mode_of("a.zarr/w"), file_modes("a.zarr")) == (0o750, 0o700, {0o640})


def test_a_draft_is_private_from_the_start():
    with replacing(saved("a.npz", 0o640)) as draft:
        assert mode_of(draft) == 0o600
    os.mkdir("folder", 0o750)
    with replacing("folder", is_folder=True) as draft:
        assert mode_of(draft) == 0o700


def test_a_new_output_is_no_wider_than_its_inputs():
    inputs = [saved("a.npz", 0o644), saved("b.npz", 0o660), "s3://bucket/c.npz"]
    with replacing("file", inputs=inputs) as draft:
        assert mode_of(draft) == 0o640
    with replacing("folder", is_folder=True, inputs=inputs) as draft:
        assert mode_of(draft) == 0o750
        Path(draft, "inner").touch()
    assert (mode_of("file"), mode_of("folder/inner")) == (0o640, 0o640)


def test_a_new_export_is_no_wider_than_its_source(db):
    db.ingest(saved("a.npz", 0o600), "a")
    db.execute("export 'a.npz' to 'b.safetensors'; export a to 'c.zarr'")
    assert (mode_of("b.safetensors"), mode_of("c.zarr"), file_modes("c.zarr")) == (0o600, 0o700, {0o600})


@as_root
def test_group_permissions_never_pass_to_another_group(db, monkeypatch):
    os.chown(saved("a.npz", 0o640), 1234, 5678)
    db.execute("ingest 'a.npz' as a")
    db.execute("export $t to 'a.npz'", t=SMALL)
    assert stored_modes("a") == {0o600}
    found = os.stat("a.npz")
    assert (found.st_uid, found.st_gid, mode_of("a.npz")) == (1234, 5678, 0o640)

    def refused(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refused)
    db.execute("export $t to 'a.npz'", t=SMALL)
    assert mode_of("a.npz") == 0o600


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o400, 0o400), (0o777, 0o644)]
)
@pytest.mark.parametrize("codec", [None, "zstd"])
def test_a_snapshot_is_no_wider_than_its_narrowest_source(db, mode, expected, codec):
    saved("1.npz", 0o644)
    saved("2.npz", mode)
    db.ingest("{step}.npz", "series", codec=codec)
    assert stored_modes("series") == {expected}
    assert file_modes(STORE / "names") == {0o644}


def test_a_folder_counts_with_all_its_files(db):
    db.execute("export $t to 'a.zarr'; ingest 'a.zarr' as open", t=SMALL)
    os.chmod(next(path for path in files_under("a.zarr") if path.name != "zarr.json"), 0o600)
    db.execute("ingest 'a.zarr' as closed")
    assert (stored_modes("open"), stored_modes("closed")) == ({0o644}, {0o600})


@pytest.mark.parametrize("source", ["{}", "({} | rename 'w' to 'v')", "{}['w']", "{}_let", "${}"])
def test_a_view_is_no_wider_than_the_snapshot_behind_it(db, source):
    for name, mode in {"private": 0o600, "public": 0o644}.items():
        db.ingest(saved(f"{name}.npz", mode), name)
        db.execute(f"let {name}_let = {name} | keep 'w'")
        db.execute(f"ingest {source.format(name)} as {name}_copy", **{name: db[name]})
        assert stored_modes(f"{name}_copy") == {mode}


def test_a_replace_is_no_wider_than_either(db):
    db.ingest(SMALL, "x")
    db.ingest(saved("a.npz", 0o640), "x", replace=True)
    assert stored_modes("x") == {0o640}
    with db.writer("x", replace=True) as writer:
        writer.add("w", SMALL["w"])
    assert stored_modes("x") == {0o640}


def test_chunks_are_shared_only_between_snapshots_of_one_mode(db):
    modes = {"a": 0o600, "b": 0o644, "c": 0o600, "d": 0o644}
    for name, mode in modes.items():
        db.ingest(saved(f"{name}.npz", mode, {"frozen": FROZEN}), name)
    assert {name: stored_modes(name) for name in modes} == {name: {mode} for name, mode in modes.items()}
    assert [path.stat().st_nlink for path in holders(STORE, FROZEN)] == [2] * 4


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_vacuum_keeps_the_modes_whatever_the_umask(db, mode):
    db.ingest(saved("a.npz", mode, {"frozen": FROZEN, "secret": SECRET}), "x")
    db.ingest({"frozen": FROZEN}, "x", replace=True)
    before = mode_of(group_of(STORE, "x"))
    os.umask(0o077 if mode == 0o644 else 0)
    assert "rewrote" in str(db.query("vacuum"))
    assert (stored_modes("x"), mode_of(group_of(STORE, "x"))) == ({mode}, before)
    assert file_modes(STORE / "names") == {0o644}
    assert_holds(db, "x", {"frozen": FROZEN})
