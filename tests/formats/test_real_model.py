"""One real model in every form that people keep it in."""

import numpy as np
import pytest
from support.formats import save_on_two_ranks, write_gguf, write_torch

import tensorql as tql

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def original():
    hub = pytest.importorskip("huggingface_hub")
    return hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")


@pytest.fixture(scope="module")
def arrays(original):
    from safetensors.numpy import load_file

    return load_file(original)


@pytest.fixture
def db(tmp_path):
    with tql.connect(tmp_path / "store") as connection:
        yield connection
    for file in filter(lambda path: path.is_file(), list(tmp_path.rglob("*"))):
        file.unlink()


def two_ranks(folder, arrays):
    np.savez(folder / "x.npz", **arrays)
    return save_on_two_ranks(folder / "x.npz", folder / "checkpoint")


@pytest.mark.parametrize("write", [write_torch, two_ranks, write_gguf])
def test_every_form_is_equal(db, tmp_path, original, arrays, write):
    result = db.query("diff $ref $act expect bitwise", ref=original, act=write(tmp_path, arrays))
    assert result.passed
    assert result.summary["equal"] == len(arrays) == 104


@pytest.mark.parametrize("file_format", ["safetensors", "npz", "zarr", "mindspore"])
def test_every_export_is_equal(db, tmp_path, original, file_format):
    paths = {"ref": original, "act": tmp_path / "out"}
    db.query("export $ref to $act with format=$file_format", file_format=file_format, **paths)
    act = "($act | rename 'Parameter.*.output.0' to '*')" if file_format == "mindspore" else "$act"
    assert db.query(f"diff $ref {act} expect bitwise", **paths).summary["equal"] == 104


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_quantisation_errors_match_the_library(db, tmp_path, original, arrays, type_name):
    gguf = pytest.importorskip("gguf")
    path = write_gguf(
        tmp_path, arrays, lambda array: array.ndim == 2 and array.dtype.kind == "f" and type_name
    )
    query = "diff $ref $act where act_storage = $type select name, max_abs, rmse"
    rows = {row["name"]: row for row in db.query(query, ref=original, act=path, type=type_name).rows}
    quantized = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.tensor_type.name == type_name]
    assert len(rows) == len(quantized) == 40
    for tensor in quantized:
        error = gguf.quants.dequantize(tensor.data, tensor.tensor_type).astype(float) - arrays[tensor.name]
        assert rows[tensor.name]["max_abs"] == np.abs(error).max() > 0
        assert rows[tensor.name]["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-9)
