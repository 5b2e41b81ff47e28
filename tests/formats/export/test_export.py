import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from support.dumps import dump_tensor, execution_order
from support.formats import (
    NUMPY,
    SHAPES,
    SUB_BYTE,
    TORCH,
    assert_reads_as,
    assert_same,
    column,
    from_torch,
    random_array,
    read_all,
    small_model,
    write_npy_folder,
    write_safetensors,
    write_sharded,
)

import tensorql as tql
from tensorql.formats.export import writer as parts
from tensorql.formats.source import open_source
from tensorql.formats.zarr import writer as zarr_writer

FORMATS = ["safetensors", "npz", "zarr", "mindspore"]
every_format = pytest.mark.parametrize("file_format", FORMATS)
ONES = np.ones(2, np.float32)


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tql.connect("store") as connection:
        yield connection


@pytest.fixture
def small_pieces(monkeypatch):
    """So that small tensors cross the bounds of pieces, tasks and chunks."""
    monkeypatch.setattr(parts, "_PIECE_BYTES", 64)
    monkeypatch.setattr(parts, "TASK_BYTES", 1000)
    monkeypatch.setattr(zarr_writer, "_CHUNK_BYTES", 300)


def export(db, source, file_format, path="out", clauses=""):
    return db.query(
        f"export $source to $path with format=$f {clauses}", source=source, path=path, f=file_format
    )


def as_written(arrays, file_format):
    if file_format != "mindspore":
        return arrays
    return {f"Parameter.{name}.output.0 [step=0, rank=0, graph=0]": array for name, array in arrays.items()}


def read_by_library(path, file_format):
    if file_format == "safetensors":
        loaded = pytest.importorskip("safetensors.torch").load_file(path)
        return {name: from_torch(tensor) for name, tensor in loaded.items()}
    if file_format == "npz":
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        return dict(np.load(path))
    if file_format == "zarr":
        import zarr

        return {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}
    files = path.glob("rank_0/Net/0/0/*.npy")
    return {file.name.removeprefix("Parameter.").split(".0.0.2000")[0]: np.load(file) for file in files}


@every_format
def test_the_formats_own_library_reads_it_and_so_does_tensorql(db, tmp_path, small_pieces, file_format):
    arrays = {dtype: random_array(dtype, (5, 7)) for dtype in NUMPY if dtype != "complex128"}
    arrays |= {
        f"shape.{at}": random_array("float32", shape)
        for at, shape in enumerate([*SHAPES, (3, 101), (2, 11, 9)])
    }
    arrays["transposed"] = arrays["shape.4"].T
    result = export(db, arrays, file_format)
    assert result.rows == [
        {
            "path": "out",
            "format": file_format,
            "tensors": len(arrays),
            "nbytes": sum(a.nbytes for a in arrays.values()),
        }
    ]
    read = read_by_library(tmp_path / "out", file_format)
    assert read.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same(read[name], array, name)
    assert_reads_as("out", as_written(arrays, file_format))


@every_format
def test_a_type_is_kept_or_widened_exactly_with_a_warning(db, small_pieces, file_format):
    arrays = {dtype: random_array(dtype, (6, 40)) for dtype in TORCH + SUB_BYTE if dtype not in NUMPY}
    kept = {"zarr": arrays, "safetensors": [*TORCH, "float4_e2m1fn"]}.get(file_format, ())
    wider = {name: "float32" if "float" in name else name.rstrip("24") + "8" for name in arrays}
    warnings = export(db, arrays, file_format).warnings
    expected = {name: array if name in kept else array.astype(wider[name]) for name, array in arrays.items()}
    read = read_all("out")
    for name, array in as_written(expected, file_format).items():
        assert read[name].dtype == array.dtype
        assert np.array_equal(read[name].astype(float), array.astype(float), equal_nan=True)
    assert any("int4 as int8" in warning for warning in warnings) == (file_format != "zarr")


@every_format
def test_a_name_never_becomes_a_path(db, tmp_path, file_format):
    names = [
        "../up",
        "/root",
        "a/b",
        "a_b",
        "A_B",
        "zarr.json",
        ".",
        "..",
        "__x",
        "ü" * 300,
        "a,b",
        "a\\b",
        "in::x",
    ]
    arrays = {name: ONES * at for at, name in enumerate(names)}
    export(db, arrays, file_format, "deep/out")
    assert_reads_as("deep/out", as_written(arrays, file_format))
    assert [path.name for path in (*tmp_path.iterdir(), *tmp_path.glob("deep/*"))] == ["deep", "out"]


@every_format
def test_execution_order_is_kept_or_its_loss_is_said(db, file_format):
    with db.writer("run") as writer:
        for name, dtype in (("z", "int8"), ("a", "float64"), ("m", "float32")):
            writer.add(name, ONES.astype(dtype))
    warnings = export(db, "run", file_format).warnings
    catalog = open_source("out").catalog
    if file_format == "npz":
        assert "seq" in warnings[0]
    else:
        assert [catalog.dtype(row).name for row in catalog.default_order] == ["int8", "float64", "float32"]


def test_the_suffix_picks_the_format_and_views_and_where_apply(db):
    db.ingest(small_model(), "model")
    view = "(model | map 'embed.*' to transpose(x) | rename 'embed.*' to 'e.*')"
    for path in ("a.SAFETENSORS", "b.npz", "c.zarr/"):
        db.query(f"export {view} to $path where ndim = 2", path=path)
        assert_reads_as(path, {"e.weight": small_model()["embed.weight"].T})


def test_explain_writes_nothing(db, tmp_path):
    assert db.query("explain export $source to 'out.npz'", source=small_model()).rows
    assert not list(tmp_path.iterdir())


def make_dump(root):
    for rank in (0, 1):
        execution_order(root, ["Default/n/Mul-op7", "Default/n/Add-op1"], rank=rank, graph=2)
        for step in (2, 10):
            for name in ("Parameter.w.output.0", "Add.Add-op1.output.0", "Mul.Default_n_Mul-op7.input.1"):
                dump_tensor(root, name, ONES * step + rank, rank=rank, graph=2, step=step)
    return root


def test_a_dump_survives_with_every_column(db, tmp_path):
    dump = make_dump(tmp_path / "dump")
    dump_tensor(dump, "Parameter.data-1.output.0", ONES, graph=2, step="constants")
    dump_tensor(dump, "Add.Add-op1.output.0", -ONES, stamp=5, graph=2, step=2)
    export(db, dump, "mindspore")
    assert_reads_as("out", read_all(dump))
    for key in ("seq", "kind", "op", "node", "slot"):
        assert column("out", key) == column(dump, key)
    assert (
        tmp_path / "out/rank_1/execution_order/ms_global_execution_order_graph_2.csv"
    ).read_text() == "2\n10\n"


def test_coordinates_need_a_pin_or_a_place_in_the_path(db, tmp_path):
    db.ingest(make_dump(tmp_path / "dump"), "run")
    with pytest.raises(tql.TensorQLError, match="safetensors holds one step, and there are 2"):
        db.query("export run[rank=0] to 'out.safetensors'")
    assert "graph" in db.query("export run[rank=0, step=2] to 'out.safetensors'").warnings[0]
    assert len(db.query("export run to 's{step}/r{rank}.npz'").rows) == 4
    assert db.query("diff run 's{step}/r{rank}.npz' expect bitwise").summary["equal"] == 12


@pytest.mark.parametrize(
    ("source", "statement", "message"),
    [
        ({"a": ONES, "t": np.array(["x"])}, "to 'out.npz'", "cannot export 't': its type"),
        ({"a": ONES.astype(complex)}, "to 'out.safetensors'", "no type for 'a', which is complex128"),
        ({"__metadata__": ONES}, "to 'out.safetensors'", "cannot hold a name"),
        ({"a\0b": ONES}, "to 'out.npz'", "cannot hold a name"),
        ({"a\nb": ONES}, "to 'out' with format='mindspore'", "cannot hold a name"),
        ({"a": ONES, "Parameter.a.output.0": ONES}, "to 'out' with format='mindspore'", "would both be"),
        ({"a": ONES}, "to 'out.npz' where name = 'b'", "nothing to export"),
        ({"a": ONES}, "to 'out'", "does not say which format"),
        ({"a": ONES}, "to 'out' with format='zar'", "did you mean 'zarr'"),
        ({"a": ONES}, "to 'out.npz' with codec='zstd'", "no option 'codec'"),
        ({"a": ONES}, "to 'out.npz' limit 1", "does not take 'limit'"),
        ({"a": ONES}, "to 'out{step}.npz'", "'a' has no step"),
        ({"a": ONES}, "to 'memory://out.npz'", "local paths only"),
        ({"a": ONES}, "to 'store/out.npz'", "would change"),
    ],
)
def test_a_refusal_leaves_nothing(db, tmp_path, source, statement, message):
    db.ingest({"a": ONES}, "ref")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(tql.TensorQLError, match=message):
        db.query(f"export $source {statement}", source=source)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_input_is_never_overwritten(db, tmp_path):
    for folder in ("model", "arrays"):
        (tmp_path / folder).mkdir()
    write_safetensors(tmp_path, small_model())
    write_sharded(tmp_path / "model", small_model())
    write_npy_folder(tmp_path / "arrays", small_model())
    db.query("export 'x.safetensors' to 'group.zarr'")
    os.symlink("x.safetensors", "link.safetensors")
    os.link("x.safetensors", "hard.safetensors")
    other = "($live | derive 'b' from tensor('embed.weight', snapshot='x.safetensors'))"
    for source, target in [
        ("'x.safetensors'", "'model/../x.safetensors'"),
        ("'x.safetensors'", "'link.safetensors'"),
        ("'link.safetensors'", "'x.safetensors'"),
        ("'x.safetensors'", "'hard.safetensors'"),
        ("'model'", "'model/model-1.safetensors' where prefix = 'embed'"),
        ("'arrays'", "'arrays' with format='zarr'"),
        ("'group.zarr'", "'group.zarr'"),
        ("'group.zarr'", "'group.zarr/inside.zarr'"),
        ("'group.zarr/embed.weight'", "'group.zarr'"),
        (other, "'x.safetensors'"),
    ]:
        with pytest.raises(tql.TensorQLError, match="which must stay as it is"):
            db.query(f"export {source} to {target}", live={"a": ONES})
    for path in ("x.safetensors", "model", "arrays", "group.zarr"):
        assert_reads_as(path, small_model())


@pytest.mark.parametrize("file_format", ["zarr", "mindspore"])
def test_only_an_untouched_export_is_replaced(db, tmp_path, file_format):
    (tmp_path / "out").mkdir()
    export(db, {"old": ONES}, file_format)
    export(db, {"new": ONES}, file_format)
    assert_reads_as("out", as_written({"new": ONES}, file_format))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    (tmp_path / "mine").mkdir()
    for folder in ("out", "mine"):
        (tmp_path / folder / "notes.txt").write_text("x")
        with pytest.raises(tql.TensorQLError, match="holds files that export did not write"):
            export(db, {"a": ONES}, file_format, folder)
        with pytest.raises(tql.TensorQLError, match="exists and is not a file"):
            export(db, {"a": ONES}, "npz", folder)
        assert (tmp_path / folder / "notes.txt").exists()


def test_damage_to_an_exported_group_never_reads_as_zeros(db, tmp_path, small_pieces):
    export(db, small_model(), "zarr")
    (tmp_path / "out/embed.weight/c.1.0").unlink()
    with pytest.raises(tql.TensorQLError, match="its chunk 'c.1.0' is missing"):
        read_all("out")
    shutil.rmtree(tmp_path / "out/embed.weight")
    with pytest.raises(tql.TensorQLError, match="exported with 3 arrays, and has 2 left"):
        read_all("out")


@every_format
def test_tasks_may_run_twice_in_any_order_after_pickling(db, small_pieces, monkeypatch, file_format):
    def run(tasks, activity, total):
        copies = pickle.loads(pickle.dumps(list(tasks)))
        assert len(copies) > 3
        results = [task.run() for task in copies + copies[::-1]]
        yield from results[: len(copies)]

    monkeypatch.setattr(db._state.executor, "run", run)
    export(db, small_model(), file_format)
    assert_reads_as("out", as_written(small_model(), file_format))


def test_a_file_that_the_safetensors_library_refuses_replaces_nothing(db, tmp_path, monkeypatch):
    target = tmp_path / "out.safetensors"
    db.query("export $source to $target", source={"w": ONES}, target=str(target))
    before = target.read_bytes()
    monkeypatch.setattr(parts.FormatWriter, "values", lambda *arguments: [])
    with pytest.raises(tql.TensorQLError, match="the safetensors library refuses"):
        db.query("export $source to $target", source={"w": 2 * ONES}, target=str(target))
    assert target.read_bytes() == before
