"""A view of tensors that span several blocks, through each statement that reads one."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tensorql as tql

STEPS = """
    rename 'h.{n}.*' to 'layers.{n}.*'
    | derive 'layers.{n}.qk' from concat(transpose(tensor('layers.{n}.q')), tensor('layers.{n}.k'), axis=0)
    | map '*.q' to cast(interleave(transpose(x), heads=5) * 2, 'float16')
    | skip '*.k'
"""


@pytest.fixture(params=["in place", "ingested"])
def db_and_expected(request, tmp_path):
    q, k = np.random.default_rng(0).standard_normal((2, 700, 700), np.float32)
    save_file({"h.0.q": q, "h.0.k": k}, tmp_path / "source.safetensors")
    db = tql.connect(tmp_path / "store.zarr")
    naming = "let source = $path" if request.param == "in place" else "ingest $path as source"
    db.execute(f"{naming}; let converted = source | {STEPS}", path=tmp_path / "source.safetensors")
    rotary = q.T.reshape(5, 2, 70, 700).swapaxes(1, 2).reshape(700, 700)
    return db, {"layers.0.q": (rotary * 2).astype(np.float16), "layers.0.qk": np.concatenate([q.T, k])}


def test_diff(db_and_expected):
    db, expected = db_and_expected
    assert db.query("diff $expected converted expect bitwise", expected=expected).passed
    expected["layers.0.qk"][698, 3] += 1
    rows = db.query("diff $expected converted having n_diff > 0 select worst_index", expected=expected).rows
    assert rows == [{"worst_index": [698, 3]}]


def test_ingest_and_export(db_and_expected, tmp_path):
    db, expected = db_and_expected
    db.execute("ingest converted as kept; export converted to $path", path=tmp_path / "out.safetensors")
    for copy in (db["kept"], load_file(tmp_path / "out.safetensors")):
        assert copy.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_array_equal(np.asarray(copy[name]), array, strict=True)
