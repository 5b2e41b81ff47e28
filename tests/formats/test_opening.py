"""Paths, folders, series, plugins, and what is said about a file that cannot be read."""

import gzip
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.formats import CASES, assert_reads_as, read_all, small_model, write_npz, write_safetensors

import tensorql as tql
from tensorql import TensorQLError
from tensorql.formats.source import open_source

ONES = np.ones(3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "it is a Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "it is a web page"),
        (gzip.compress(b"abc", mtime=0), "it is a gzip archive"),
        (pickle.dumps({"a": [1.0] * 9}, 4), "it is a plain pickle"),
        (b"hello, world", "it is not valid safetensors, nor in any other format"),
        (b"PK\3\4" + bytes(100), "it is a zip archive that is truncated or damaged"),
    ],
)
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_bad_file_is_named_once_with_its_cause(tmp_path, content, message, in_folder):
    (path := tmp_path / "w.SAFETENSORS").write_bytes(content)
    with pytest.raises(TensorQLError) as caught:
        open_source(tmp_path if in_folder else path)
    assert str(caught.value).startswith(f"cannot read '{path}': {message}")


def test_a_missing_path_suggests_the_nearest_name(tmp_path):
    (tmp_path / "runs").mkdir()
    write_safetensors(tmp_path / "runs", {"a": ONES}, "model.safetensors")
    for mistyped, hint in (("runs/modle.safetensors", "model.safetensors"), ("rnus/a/b.npy", "runs")):
        with pytest.raises(TensorQLError, match=f"no such file or folder\n  hint: did you mean '{hint}'"):
            open_source(tmp_path / mistyped)


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("nowhere")
    for path, message in (
        ("pipe", "pipe or a device"),
        ("link", "link to something"),
        (".", "holds no file"),
    ):
        with pytest.raises(TensorQLError, match=message):
            open_source(tmp_path / path)


@pytest.mark.parametrize(
    "name", ["a b", "ü😀", "[x]*?", "{step}", "it's", "%20#", "-x", "a::b", os.fsdecode(b"\xff")]
)
def test_odd_paths(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    np.save(tmp_path / name / f"{name}.npy", ONES)
    for path in (f"~/{name}/{name}.npy", f"./{name}/", Path(name), f"file://{tmp_path}/{name}"):
        assert_reads_as(path, {name: ONES})


def test_a_folder_gives_every_file_and_passes_over_strays(tmp_path):
    (tmp_path / "sub" / "empty").mkdir(parents=True)
    np.save(tmp_path / "sub" / "a.b.npy", ONES)
    np.save(tmp_path / "upper.npy", ONES)
    (tmp_path / "upper.npy").rename(tmp_path / "upper.NPY")
    write_npz(tmp_path, {"z": ONES})
    write_safetensors(tmp_path, {"s": ONES})
    strays = {"README.md": b"# x", ".DS_Store": b"\0", "._z.npy": b"\0\5", "config.json": b"{}", "log": b""}
    for name, content in strays.items():
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / "notes.zip", "w") as archive:
        archive.writestr("a.txt", "x")
    assert_reads_as(tmp_path, dict.fromkeys(["sub.a.b", "upper", "z", "s"], ONES))
    before = open_source(tmp_path).identity
    (tmp_path / "log").write_text("more")
    assert open_source(tmp_path).identity == before
    np.save(tmp_path / "new.npy", ONES)
    assert open_source(tmp_path).identity != before


def test_raw_weight_files_are_not_taken_for_a_format(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(600):
        (tmp_path / f"raw{number}").write_bytes(bytes([(8, 10, 16)[number % 3]]) + rng.bytes(200))
    np.array([5, ord("{")]).tofile(tmp_path / "ids")
    np.save(tmp_path / "w.npy", ONES)
    assert_reads_as(tmp_path, {"w": ONES})


def test_one_name_in_two_files_is_an_error(tmp_path):
    np.save(tmp_path / "a.npy", ONES)
    write_npz(tmp_path, {"a": ONES})
    with pytest.raises(TensorQLError, match="a tensor named 'a' is in both 'a.npy' and 'x.npz'"):
        open_source(tmp_path)


def test_a_folder_that_links_to_itself_is_refused(tmp_path):
    (tmp_path / "again").symlink_to(".")
    with pytest.raises(TensorQLError, match="link to itself"):
        open_source(tmp_path)


def test_a_series_gives_coordinates_in_numeric_order(tmp_path):
    expected = {}
    for step in (2, 10, 100):
        (tmp_path / f"ckpt-{step}").mkdir()
        for rank in (0, 1):
            np.save(tmp_path / f"ckpt-{step}" / f"act_{rank:02}.npy", ONES * step + rank)
            expected[f"act [step={step}, rank={rank}]"] = ONES * step + rank
    (tmp_path / "ckpt-best").mkdir()
    (tmp_path / "ckpt-7").write_text("a file, where the pattern has a folder")
    pattern = f"{tmp_path}/ckpt-{{step}}/act_{{rank}}.npy"
    assert_reads_as(pattern, expected)
    assert list(read_all(pattern)) == list(expected)
    with tql.connect(tmp_path / "store") as db:
        rows = db.query("diff $run[rank=1] across step select step, max_abs", run=pattern).rows
    assert [(row["step"], row["max_abs"]) for row in rows] == [(10, 8), (100, 90)]


def test_a_series_with_a_hole_or_a_double_is_an_error(tmp_path):
    for folder in ("s1", "s2"):
        (tmp_path / folder).mkdir()
    for name in ("s1/w.npy", "r1.npy", "r01.npy"):
        np.save(tmp_path / name, ONES)
    for pattern, message in {
        "s{step}/w.npy": "nothing matches 'w.npy' in '.*s2'",
        "t{step}.npy": "nothing matches 't{step}.npy'",
        "r{rank}.npy": "have the same numbers",
        "r{rank}{step}.npy": "need some text between",
    }.items():
        with pytest.raises(TensorQLError, match=message):
            open_source(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize(("case", "module"), [("hdf5", "h5py"), ("orbax", "tensorstore"), ("gguf", "gguf")])
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, case, module):
    options = {"quantize": lambda array: "Q8_0"} if case == "gguf" else {}
    path = CASES[case].writer(tmp_path, small_model(), **options)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TensorQLError, match=re.escape("pip install 'tensorql[formats]'")):
        open_source(path)


def test_reading_imports_no_framework(tmp_path):
    names = ("safetensors", "pytorch", "distributed", "gguf", "onnx", "zarr3-raw", "polygraphy")
    paths = [str(CASES[name].write(tmp_path / name, small_model())) for name in names]
    script = f"""
import sys
from tensorql.formats.source import open_source
print([len(open_source(path).tensor(0).read_flat(0, 4)) for path in {paths}])
print(sorted({{"torch", "onnx", "gguf", "zarr", "polygraphy", "ml_dtypes", "h5py"}} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output == f"{[4] * len(paths)}\n[]\n"


def test_another_package_adds_a_format_through_its_entry_point(tmp_path):
    (tmp_path / "vec_format.py").write_text("""
from tensorql.plugin import ByteTensor, Format, Snapshot, dtype_named

def open_file(candidate):
    tensor = ByteTensor(dtype_named("uint8"), (candidate.content.size - 4,), candidate.content, 4)
    return Snapshot.of([candidate.stem], [tensor])

FORMAT = Format("vec", "bytes", lambda candidate: candidate.head.startswith(b"VEC1"), open_file)
""")
    (record := tmp_path / "vec-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vec\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[tensorql.formats]\nvec = vec_format:FORMAT\n")
    (tmp_path / "w.vec").write_bytes(b"VEC1\1\7\3")
    query = "stats 'w.vec' select name, max; show formats"
    command = [sys.executable, "-m", "tensorql", "--format", "csv", "-c", query]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "w,7" in output
    assert "\nvec," in output
