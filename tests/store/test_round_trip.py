import numpy as np
import pytest
import xxhash
import zarr
from support.stores import assert_holds, group_of, read_with_zarr, sample, small_chunks  # noqa: F401

import tensorql as tql
from tensorql.aggregations.summary import FIELDS
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import DTYPES, FLOAT32
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ArrayTensor, Undecodable
from tensorql.store import layout
from tensorql.store.store import Store

pytestmark = pytest.mark.usefixtures("small_chunks")
codecs = pytest.mark.parametrize("codec", ["none", "zstd"])


def ingested(tmp_path, source, codec="none"):
    db = tql.connect(tmp_path / "store")
    db.execute("ingest $source as x replace with codec=$codec", source=source, codec=codec)
    return db


def opened(tmp_path):
    return Store(str(tmp_path / "store")).open("x")


@codecs
def test_every_dtype_comes_back_bit_for_bit_also_through_plain_zarr(tmp_path, codec):
    rng, tensors = np.random.default_rng(0), {}
    for dtype in (dtype for dtype in DTYPES if dtype.numeric):
        top = 2 if dtype.kind == "bool" else 1 << min(8, dtype.bits - (dtype.bits < 8))
        bits = rng.integers(0, top, (3, 5 * dtype.itemsize), np.uint8)
        tensors[dtype.name] = dtype.to_numpy(bits.view(dtype.storage))
    db = ingested(tmp_path, tensors, codec)
    assert_holds(db, "x", tensors)
    for name, expected in tensors.items():
        assert read_with_zarr(tmp_path / "store", "x", name).tobytes() == expected.tobytes(), name


@codecs
@pytest.mark.parametrize("seed", range(6))
def test_sizes_around_block_and_chunk_boundaries(tmp_path, codec, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1, 7, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK, 4 * BLOCK + 1, 9 * BLOCK - 3], 7)
    types = rng.choice(["float32", "float32", "float64"], 7)
    tensors = {f"t{n}": rng.integers(0, 99, size).astype(types[n]) for n, size in enumerate(sizes)}
    np.savez(tmp_path / "in.npz", **tensors)
    db = ingested(tmp_path, tmp_path / "in.npz" if seed % 2 else tensors, codec)
    assert_holds(db, "x", tensors)
    snapshot = opened(tmp_path)
    for row, name in enumerate(snapshot.catalog.name):
        if not (values := tensors[name]).size:
            continue
        assert np.array_equal(read_with_zarr(tmp_path / "store", "x", name), values)
        blocks = [values[at : at + BLOCK] for at in range(0, values.size, BLOCK)]
        numbers = snapshot.extents.first_block[row] + np.arange(len(blocks))
        records = snapshot.extents.blobs[snapshot.extents.blob[row]].records(numbers[::-1])
        assert [high << 64 | low for high, low in records.digests.tolist()][::-1] == [
            xxhash.xxh3_128_intdigest(block.tobytes()) for block in blocks
        ]
        assert records.summaries[::-1, FIELDS.index("n_zero")].tolist() == [(b == 0).sum() for b in blocks]


@pytest.mark.parametrize("seed", range(40))
def test_no_block_spans_two_chunks_and_little_is_wasted(seed):
    rng = np.random.default_rng(seed)
    numel = rng.integers(1, rng.choice([10, BLOCK, 3 * BLOCK, 20 * BLOCK]), rng.integers(1, 60))
    spec, offsets = layout.place(numel, FLOAT32, None, remote=bool(seed % 2))
    assert (offsets[1:] >= (offsets + numel)[:-1]).all()
    assert offsets[-1] + numel[-1] == spec.length < numel.sum() + spec.n_chunks * BLOCK
    for offset, size in zip(offsets, numel):
        starts = np.arange(offset, offset + size, BLOCK)
        assert (starts // spec.chunk == (np.minimum(starts + BLOCK, offset + size) - 1) // spec.chunk).all()


@codecs
def test_random_boxes_equal_numpy(tmp_path, codec):
    rng = np.random.default_rng(1)
    values = rng.standard_normal((40, 30, 1100), np.float32)
    ingested(tmp_path, {"first": values[0, 0], "t": values}, codec)
    for _ in range(8):
        tensor = opened(tmp_path).tensor(1)
        for _ in range(4):
            box = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in values.shape)
            assert np.array_equal(tensor.read(box), values[box])
            start, stop = sorted(rng.integers(0, values.size, 2).tolist())
            assert np.array_equal(tensor.read_flat(start, stop), values.reshape(-1)[start:stop])


def test_every_catalog_column_comes_back(tmp_path):
    names = ["", "a/../b", "nul\0", "é😀", "lone\ud800", 'quote"\n', "broken"]
    tensors = [ArrayTensor(FLOAT32, (n,), np.ones(n, np.float32)) for n in range(6)]
    columns = {
        "seq": [6, 5, 4, 3, 2, 1, 0],
        "step": [0, 1, None, 1 << 62, 0, 0, 0],
        "rank": 3,
        "graph": 0,
        "slot": [None] * 6 + [2],
        "kind": ["param", None, *["grad"] * 5],
        "op": ["", "Add", None, "Add", "×", None, None],
        "node": names,
        "storage": [None] * 6 + ["Q4_0"],
    }
    source = Snapshot.of(names, [*tensors, Undecodable(FLOAT32, (1 << 40, 2), "no codec")], **columns)
    result = tql.connect(tmp_path / "store").query("ingest $source as x", source=source)
    assert any("stay unchecked" in warning for warning in result.warnings)
    before, after = source.catalog, opened(tmp_path).catalog
    for column in ("name", "dtype_code", "shape", "numel"):
        assert getattr(after, column).tolist() == getattr(before, column).tolist()
    assert {key: column.tolist() for key, column in after.optional.items()} == {
        key: column.tolist() for key, column in before.optional.items()
    }
    assert opened(tmp_path).tensor(6) == Undecodable(FLOAT32, (1 << 40, 2), "no codec")


def test_a_snapshot_of_empty_tensors(tmp_path):
    tensors = {"a": np.zeros((0, 3), np.float32), "b": np.zeros(0, np.int8)}
    db = ingested(tmp_path, tensors)
    assert_holds(db, "x", tensors)
    assert [row["status"] for row in db.query("diff x $t", t=tensors).rows] == ["equal", "equal"]
    assert db.query("verify x").rows[0]["blocks"] == 0


@codecs
@pytest.mark.filterwarnings("error")
def test_zarr_understands_the_whole_store(tmp_path, codec):
    ingested(tmp_path, sample(0), codec)
    members = dict(zarr.open_group(tmp_path / "store", mode="r").members(max_depth=None))
    arrays = [member for member in members.values() if isinstance(member, zarr.Array)]
    assert len(arrays) == 10
    for array in arrays:
        assert array[:].shape == array.shape
    assert members[f"names/{b'x'.hex()}"].attrs["tensors"] == 4


def test_zstd_makes_compressible_values_smaller(tmp_path):
    ingested(tmp_path, {"t": np.arange(8 * BLOCK, dtype=np.float32) % 5}, "zstd")
    chunks = list((group_of(tmp_path / "store", "x") / "values/float32").glob("c.*"))
    assert 0 < sum(chunk.stat().st_size for chunk in chunks) < BLOCK


@codecs
def test_a_stored_snapshot_can_replace_itself_through_a_view(tmp_path, codec):
    tensors = sample(0)
    db = ingested(tmp_path, tensors, codec)
    db.execute("ingest (x | map 'weight' to transpose(x) | skip 'ids') as x replace")
    del tensors["ids"]
    assert_holds(db, "x", {**tensors, "weight": tensors["weight"].T})
