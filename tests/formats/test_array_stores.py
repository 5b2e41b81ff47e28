"""What is particular to zarr, HDF5, Keras, Orbax and Polygraphy."""

import base64
import io
import json
import zipfile

import numpy as np
import pytest
from support.formats import (
    assert_reads_as,
    random_array,
    read_all,
    small_model,
    to_torch,
    write_hdf5,
    write_orbax,
    write_zarr,
)

import tensorql as tql
from tensorql.formats.source import open_source

GRID = random_array("float32", (12, 10))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compressors", [None, "auto"])
def test_zarr_chunks_that_were_never_written_hold_the_fill_value(tmp_path, zarr_format, compressors):
    import zarr

    options = {"zarr_format": zarr_format, "compressors": compressors, "fill_value": np.nan}
    array = zarr.create_array(tmp_path / "w.zarr", shape=(12, 10), chunks=(5, 4), dtype=">f4", **options)
    array[:6] = GRID[:6]
    assert_reads_as(tmp_path / "w.zarr", {"w": array[:]})


def test_zarr_shards(tmp_path):
    assert_reads_as(write_zarr(tmp_path, {"w": GRID}, chunks=(3, 2), shards=(6, 6)), {"w": GRID})


@pytest.mark.parametrize(
    ("driver", "dtype"), [("zarr", "bfloat16"), ("zarr3", "bfloat16"), ("zarr3", "float8_e4m3fn")]
)
def test_zarr_types_that_only_tensorstore_writes(tmp_path, driver, dtype):
    tensorstore, array = pytest.importorskip("tensorstore"), GRID.astype(dtype)
    spec = {"driver": driver, "kvstore": f"file://{tmp_path}/w/"}
    tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()
    assert_reads_as(tmp_path / "w", {"w": array})


def test_a_zarr_codec_that_unpickles_is_not_run(tmp_path):
    write_zarr(tmp_path, {"w": GRID}, zarr_format=2)
    metadata = json.loads((tmp_path / "w/.zarray").read_text())
    (tmp_path / "w/.zarray").write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    assert read_all(tmp_path) == {"w": "its codec, pickle, is not supported"}


def test_a_store_is_not_taken_for_a_plain_group(tmp_path):
    with tql.connect(tmp_path / "store") as db:
        db.ingest({"w": GRID}, "ref")
    with pytest.raises(tql.TensorQLError, match="it is a TensorQL store"):
        open_source(tmp_path / "store")


def test_hdf5_layouts_and_links(tmp_path):
    h5py = pytest.importorskip("h5py")
    other = write_hdf5(tmp_path, {"w": GRID})
    with h5py.File(path := tmp_path / "y.h5", "w", userblock_size=512) as file:
        file["group/big"] = GRID.astype(">f4")
        file.create_dataset("chunked", data=GRID.astype(">f4"), chunks=(5, 3), shuffle=True)
        file.create_dataset("unwritten", (2,), "f4", fillvalue=7)
        file["hard"], file["group/soft"], file["group/loop"] = (
            file["group/big"],
            h5py.SoftLink("big"),
            file["group"],
        )
    expected = dict.fromkeys(["group.big", "chunked", "hard", "group.soft"], GRID)
    assert_reads_as(path, expected | {"unwritten": np.full(2, 7, "f4")})
    with h5py.File(path, "w") as file:
        file["link"], file["text"] = h5py.ExternalLink(other, "w"), "abc"
        file.create_dataset("raw", (2,), "f4", external=[(str(other), 0, 8)])
    assert read_all(path) == {
        "link": "it is a link to another file or to a group",
        "raw": "its values are in other files",
        "text": "its type, object, is not supported",
    }


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_keras_weights_with_bfloat16_bare_archived_and_sharded(tmp_path, compression):
    h5py, array = pytest.importorskip("h5py"), GRID.astype("bfloat16")
    with h5py.File(weights := tmp_path / "model_00000.weights.h5", "w") as file:
        file.create_dataset("layers/dense/vars/0", data=array.view("V2")).attrs["dtype"] = "bfloat16"
    with zipfile.ZipFile(tmp_path / "model.keras", "w", compression) as archive:
        archive.writestr("metadata.json", "{}")
        archive.write(weights, "model.weights.h5")
    index = {"metadata": {"total_size": 240}, "weight_map": {"/layers/dense/vars": [weights.name]}}
    (tmp_path / "model.weights.json").write_text(json.dumps(index))
    for path in tmp_path.iterdir():
        assert_reads_as(path, {"layers.dense.vars.0": array})


def test_an_orbax_step_prefixes_its_items_and_notices_a_lost_array(tmp_path):
    write_orbax(tmp_path / "state", small_model())
    (tmp_path / "_CHECKPOINT_METADATA").write_text("{}")
    assert_reads_as(tmp_path, {f"state.{name}": array for name, array in small_model().items()})
    lost = {"key_metadata": [{"key": "a"}, {"key": 0}], "value_metadata": {"value_type": "jax.Array"}}
    (tmp_path / "state/_METADATA").write_text(json.dumps({"tree_metadata": {"('a', 0)": lost}}))
    assert "has no array for it" in read_all(tmp_path)["state.a.0"]
    with pytest.raises(tql.TensorQLError, match="not finished"):
        open_source((tmp_path / "state").rename(tmp_path / "1.orbax-checkpoint-tmp-0"))


def test_polygraphy_runners_iterations_and_torch_values(tmp_path):
    comparator = pytest.importorskip("polygraphy.comparator")
    large = random_array("float32", (1 << 20,))  # Longer than a window of the scan.
    results = comparator.RunResults()
    results.append(("a", [comparator.IterationResult({"y": array}) for array in (large, GRID)]))
    results.append(("b", [comparator.IterationResult({"y": to_torch(GRID.astype("bfloat16"))})]))
    results.save(str(tmp_path / "x.json"))
    expected = {"a.y [step=0]": large, "a.y [step=1]": GRID, "b.y [step=0]": GRID.astype("bfloat16")}
    assert_reads_as(tmp_path / "x.json", expected)


def test_polygraphy_inputs_and_a_folder_of_iterations(tmp_path):
    serde, comparator = pytest.importorskip("polygraphy.json"), pytest.importorskip("polygraphy.comparator")
    expected = {"x [step=0]": GRID, "x [step=1]": -GRID}
    serde.save_json([{"x": GRID}, {"x": -GRID}], str(tmp_path / "inputs.json"))
    assert_reads_as(tmp_path / "inputs.json", expected)
    for step, array in enumerate(expected.values()):
        results = comparator.RunResults([("r", [comparator.IterationResult({"x": array})])])
        results.save(str(tmp_path / "outputs" / f"{step:010}.json"))
    assert_reads_as(tmp_path / "outputs", expected)


@pytest.mark.parametrize(
    "encode", [lambda data: data.decode("latin-1"), lambda data: base64.b64encode(data).decode()]
)
def test_polygraphy_files_of_old_releases(tmp_path, encode):
    np.savez(data := io.BytesIO(), GRID)
    iteration = {"outputs": {"y": {"values": {"array": encode(data.getvalue())}}}, "runner_name": "r"}
    (tmp_path / "x.json").write_text(json.dumps({"lst": [["r", [iteration]]]}))
    assert_reads_as(tmp_path / "x.json", {"y": GRID})
