import json

import ml_dtypes
import numpy as np
import pytest
from support.formats import (
    TORCH,
    assert_reads_as,
    column,
    random_array,
    read_all,
    safetensors_bytes,
    small_model,
    to_torch,
    write_safetensors,
    write_sharded,
)

from tensorql import TensorQLError
from tensorql.formats.safetensors.reader import TYPES
from tensorql.formats.source import open_source


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": list(offsets)}


def written(tmp_path, header, data=b""):
    (tmp_path / "x.safetensors").write_bytes(safetensors_bytes(header, data))
    return tmp_path / "x.safetensors"


def test_every_type_that_torch_can_save(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    arrays = {name: random_array(name, (4, 6)) for name in TORCH if name != "complex128"}
    library.save_file({name: to_torch(array) for name, array in arrays.items()}, tmp_path / "x")
    assert_reads_as(tmp_path / "x", arrays)
    assert len(TYPES) == 22 == len(arrays) + len(["F4", "F6_E2M3", "F6_E3M2"])


def test_float4_is_unpacked_low_nibble_first_as_from_a_live_or_saved_tensor(tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    tensors = {"w": torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    library.save_file(tensors, tmp_path / "x")
    torch.save(tensors, tmp_path / "y")
    for source in (tmp_path / "x", tmp_path / "y", tensors):
        assert_reads_as(source, {"w": np.array([[0.5, 1, 6, -6]], ml_dtypes.float4_e2m1fn)})


@pytest.mark.parametrize("code", ["F6_E2M3", "F6_E3M2"])
def test_float6_gives_opaque_codes(tmp_path, code):
    codes = [1, 2, 63, 32, 0, 7, 9, 44]
    data = sum(code << 6 * at for at, code in enumerate(codes)).to_bytes(6, "little")
    path = written(tmp_path, {"w": entry(code, (2, 4), (0, 6))}, data)
    assert_reads_as(path, {"w": np.array(codes, np.uint8).reshape(2, 4)})
    assert open_source(path).catalog.dtype(0).kind == "opaque"


@pytest.mark.parametrize("options", [{"indent": 2}, {"sort_keys": True}, {"separators": (",", ":")}])
@pytest.mark.parametrize("name", ["w", 'a"\\\n', "ü😀", '"x":{"dtype":"F32"'])
@pytest.mark.parametrize("metadata", [None, {"k": '},"v":{'}])
def test_any_spelling_of_the_header(tmp_path, options, name, metadata):
    header = {"__metadata__": metadata, "u": entry("U8", (1,), (0, 1)), name: entry("F32", (), (1, 5))}
    path = written(tmp_path, f" {json.dumps(header, **options)} ".encode(), b"\7" + np.float32(2).tobytes())
    assert_reads_as(path, {"u": np.array([7], np.uint8), name: np.float32(2)})


def test_no_tensors_is_valid(tmp_path):
    assert read_all(written(tmp_path, {})) == read_all(written(tmp_path, {"__metadata__": {}})) == {}


def test_a_future_type_is_unchecked(tmp_path):
    path = written(tmp_path, {"a": entry("F3", (8,), (0, 3)), "b": entry("U8", (1,), (3, 4))}, b"abcd")
    assert read_all(path) == {"a": "its type, F3, is not supported", "b": [100]}


ONE = '"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}'


@pytest.mark.parametrize(
    ("header", "n_bytes", "message"),
    [
        ({"w": entry()}, 3, "it is truncated"),
        ({"w": entry()}, 5, "1 bytes after its last tensor"),
        ({"w": entry(shape=(2,))}, 4, "has 4 bytes, which does not fit float32"),
        ({"w": entry("F4", (3,), (0, 1))}, 1, "does not fit"),
        ({"w": entry(), "v": entry()}, 4, "overlap"),
        ({"w": entry(offsets=(4, 8))}, 8, "gap"),
        ({"w": entry(shape=(-1,))}, 4, "needs a valid dtype, shape"),
        ({"w": entry(shape=(True,))}, 4, "needs a valid dtype, shape"),
        ({"w": {"dtype": "F32"}}, 4, "needs a valid dtype, shape"),
        ({"w": entry(shape=(1 << 32, 1 << 32), offsets=(0, 0))}, 0, "limit of 2\\^50"),
        (f"{{{ONE},{ONE}}}".encode(), 4, "overlap"),
        (f"{{{ONE}, {ONE}}}".encode(), 4, "names 'w' twice"),
        (f"{{{ONE},}}".encode(), 4, "not valid JSON"),
        (b'{"\xff":1}', 0, "not UTF-8"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, header, n_bytes, message):
    with pytest.raises(TensorQLError, match=f"x.safetensors': .*{message}"):
        open_source(written(tmp_path, header, bytes(n_bytes)))


def test_execution_order_comes_from_the_metadata_if_it_fits(tmp_path):
    tensors = {"a": entry(), "b": entry(offsets=(4, 8))}
    path = written(tmp_path, {"__metadata__": {"tensorql.seq": '["b","gone","a"]'}, **tensors}, bytes(8))
    assert column(path, "seq") == {"a": 2, "b": 0}
    snapshot = open_source(
        written(tmp_path, {"__metadata__": {"tensorql.seq": '["b"]'}, **tensors}, bytes(8))
    )
    assert not snapshot.catalog.ordered
    assert "is ignored" in snapshot.warnings[0]


def test_a_model_folder_reads_one_form_of_its_weights(tmp_path):
    write_sharded(tmp_path, small_model())
    write_safetensors(tmp_path, small_model(seed=5), "consolidated.safetensors")
    (tmp_path / "pytorch_model.bin").write_text("not read")
    assert_reads_as(tmp_path, small_model())
    assert_reads_as(tmp_path / "model.safetensors.index.json", small_model())
    (tmp_path / "2_Dense").mkdir()
    write_safetensors(tmp_path / "2_Dense", small_model(), "model.safetensors")
    assert_reads_as(tmp_path, small_model() | {f"2_Dense.{name}": one for name, one in small_model().items()})
    assert list(open_source(tmp_path).unread) == ["consolidated.safetensors", "pytorch_model.bin"]


def test_a_model_folder_may_be_links_into_a_cache(tmp_path):
    (tmp_path / "snapshot").mkdir(), (tmp_path / "blobs").mkdir()
    for file in write_sharded(tmp_path / "blobs", small_model()).iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{file.name}")
    assert_reads_as(tmp_path / "snapshot", small_model())


def test_identity_follows_every_shard(tmp_path):
    before = open_source(write_sharded(tmp_path, small_model())).identity
    write_safetensors(tmp_path, {"layers.0.bias": np.zeros(32, np.float32)}, "model-1.safetensors")
    assert open_source(tmp_path).identity not in (before, None)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"x": "model-9.safetensors"}, "1 of its 3 shards cannot be found: 'model-9.safetensors'"),
        ({"x": "../outside.safetensors"}, "leaves the folder"),
        ({"x": "{outside}"}, "leaves the folder"),
        ({"x": "model-0.safetensors"}, "it lists 'x', which no shard holds"),
        ({"x": "copy.safetensors"}, "'embed.weight' is in both 'copy.safetensors' and 'model-0.safetensors'"),
        ({"x": "model.safetensors.index.json"}, "is another index"),
        ({"x": 3}, "must give a file name"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, extra, message):
    outside = write_safetensors(tmp_path, {"x": np.ones(1)}, "outside.safetensors")
    (folder := tmp_path / "model").mkdir()
    index = write_sharded(folder, small_model()) / "model.safetensors.index.json"
    write_safetensors(folder, {"embed.weight": np.ones(1)}, "copy.safetensors")
    weight_map = json.loads(index.read_text())["weight_map"] | extra
    index.write_text(json.dumps({"weight_map": weight_map}).replace("{outside}", str(outside)))
    with pytest.raises(TensorQLError, match=message):
        open_source(folder)
