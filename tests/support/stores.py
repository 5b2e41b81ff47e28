"""Small snapshots, and ways to look inside a store."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tensorql.core.boxes import BLOCK
from tensorql.core.units import MIB
from tensorql.store import layout


def sample(seed):
    """Several dtypes; with `small_chunks`, two chunks of float32 and a tensor that lies in both."""
    rng = np.random.default_rng(seed)
    return {
        "bias": rng.standard_normal(1000, np.float32),
        "weight": rng.standard_normal((3, BLOCK * 3 // 2), np.float32),
        "half": rng.standard_normal((8, 8)).astype(ml_dtypes.bfloat16),
        "ids": rng.integers(-9, 9, (2, 5)),
    }


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 2 * MIB)


def assert_holds(db, name, tensors):
    stored = db[name]
    assert sorted(stored) == sorted(tensors)
    for key, expected in tensors.items():
        actual = np.asarray(stored[key])
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), key
        assert actual.tobytes() == expected.tobytes(), key


def names_in(db):
    return [row["name"] for row in db.query("show snapshots").rows]


def files_under(root):
    return sorted(Path(folder, name) for folder, _, names in os.walk(root) for name in names)


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in files_under(root)}


def size_by_inode(root, pattern="*"):
    """The sizes of the files, with each counted once however many names it has."""
    found = [path.stat() for path in Path(root).rglob(pattern) if path.is_file()]
    return sum({status.st_ino: status.st_size for status in found}.values())


def chunk_bytes(store):
    return size_by_inode(store, "snapshots/*/values/*/c.*")


def holders(store, values):
    """The chunk files in which the first of these values lie, compressed or not."""
    from numcodecs.zstd import decompress

    found = []
    for path in Path(store).glob("snapshots/*/values/*/c.*"):
        data = path.read_bytes()
        if "zstd" in path.with_name("zarr.json").read_text():
            index = np.frombuffer(data[: int.from_bytes(data[:8], "little")], "<u8").reshape(-1, 2)
            data = b"".join(decompress(data[at : at + size]) for at, size in index.tolist())
        if values.reshape(-1)[:8].tobytes() in data:
            found.append(path)
    return found


def record_path(store, name):
    return Path(store, "names", name.encode().hex(), "zarr.json")


def group_of(store, name):
    return Path(store, "snapshots", json.loads(record_path(store, name).read_text())["attributes"]["id"])


def assert_tidy(store, names):
    """The store holds the files of these snapshots, and nothing else."""
    groups = [group_of(store, name) for name in names]
    assert set(Path(store, "snapshots").glob("*")) <= {*groups, Path(store, "snapshots", "zarr.json")}
    assert {path.name for path in Path(store, "names").glob("*")} - {"zarr.json"} == {
        name.encode().hex() for name in names
    }
    assert [path for group in groups for path in files_under(group) if path.name.startswith(".")] == []


def read_with_zarr(store, snapshot, tensor):
    """The recipe of docs/internals/store-format.md."""
    import zarr

    root = zarr.open_group(store, mode="r")
    group = root["snapshots/" + root["names/" + snapshot.encode().hex()].attrs["id"]]
    catalog = group["catalog"]
    row = json.loads(catalog["name"][:].tobytes()).index(tensor)
    labels = json.loads(catalog["labels"][:].tobytes())
    dtype, shape = (labels[column][int(catalog[column][row])] for column in ("dtype", "shape"))
    offset = int(catalog["offset"][row])
    values = group["values/" + dtype][offset : offset + int(np.prod(shape))].reshape(shape)
    return values.view(getattr(ml_dtypes, dtype, values.dtype))
