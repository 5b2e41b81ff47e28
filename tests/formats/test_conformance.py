"""What every format must do. A new format joins by an entry in `support.formats.CASES`."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from support.formats import CASES, SHAPES, assert_reads_as, random_array, read_all, small_model, values

import tensorql as tql
from tensorql.formats.registry import SourceLedger, formats
from tensorql.formats.source import find, format_of, open_source
from tensorql.io.location import locate

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_every_format_has_a_case():
    assert {case.format for case in CASES.values()} | {"npy"} == {found.name for found in formats()}


@every_case
def test_every_dtype_and_shape_reads_to_the_bit(case, tmp_path):
    arrays = {f"of_{dtype}.w": random_array(dtype, (5, 3)) for dtype in case.dtypes}
    arrays |= {f"shape.{at}": random_array("float32", shape) for at, shape in enumerate(SHAPES)}
    arrays["special"] = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45], np.float32)
    path = case.write(tmp_path, arrays)
    assert format_of(find(locate(str(path)), SourceLedger({}))).name == case.format
    assert_reads_as(path, case.named(arrays))


@every_case
def test_a_diff_finds_one_changed_element_in_place_and_ingested(case, tmp_path):
    arrays = small_model()
    path = case.write(tmp_path / "a b ü", arrays)
    arrays["layers.1.weight"][7, 3, 30] += 1
    with tql.connect(tmp_path / "store") as db:
        db.ingest(path, "stored")
        for ref in (path, "stored"):
            result = db.query(
                "diff $ref $act having n_diff > 0 select worst_index", ref=ref, act=case.named(arrays)
            )
            assert [row["worst_index"] for row in result.rows] == [[7, 3, 30]]
            assert result.summary["equal"] == 2


@every_case
def test_the_format_is_told_by_content(case, tmp_path):
    path = case.write(tmp_path / "made", small_model())
    for name in ("X.BIN", "x.npy", "x") if "split" not in str(case.options) else ():
        path = path.rename(path.with_name(name))
        assert_reads_as(path, case.named(small_model()))
    assert_reads_as(path, case.named(small_model()))


@every_case
def test_identity_follows_the_values_and_inputs_cover_the_files(case, tmp_path):
    folder = tmp_path / "made"
    path = case.write(folder, small_model())
    before = open_source(path)
    assert before.identity == open_source(path).identity
    assert all(any(file.is_relative_to(given) for given in before.inputs) for file in files_in(folder))
    shutil.rmtree(folder)
    case.write(folder, small_model(seed=9))
    assert before.identity is None or before.identity != open_source(path).identity


@every_case
def test_a_file_cut_short_is_an_error_or_unchecked_and_never_a_wrong_value(case, tmp_path):
    path, expected = case.write(tmp_path, small_model()), case.named(small_model())
    noticed = 0
    for file in files_in(tmp_path):
        data = file.read_bytes()
        for length in (0, 9, len(data) // 2, len(data) - 1):
            file.write_bytes(data[:length])
            try:
                read = read_all(path)
            except tql.TensorQLError as error:
                assert str(tmp_path) in str(error)
                noticed += 1
                continue
            assert read.keys() == expected.keys(), (file, length)
            noticed += any(isinstance(array, str) for array in read.values())
            assert all(isinstance(a, str) or np.array_equal(a, expected[name]) for name, a in read.items()), (
                file,
                length,
            )
        file.write_bytes(data)
    assert noticed >= 3


@every_case
def test_a_source_rewritten_after_opening_never_gives_the_new_values(case, tmp_path):
    folder = tmp_path / "made"
    snapshot, old = open_source(case.write(folder, small_model())), case.named(small_model())
    shutil.rmtree(folder)
    case.write(folder, small_model(seed=9))
    for row, name in enumerate(snapshot.catalog.name):
        try:
            assert np.array_equal(values(snapshot.tensor(row)), old[name])
        except tql.TensorQLError as error:
            assert "changed while it was being read" in str(error)


@every_case
def test_a_url_reads_like_a_path(case, tmp_path):
    path = case.write(tmp_path, small_model())
    root, memory = f"/{tmp_path.name}", fsspec.filesystem("memory")
    memory.pipe({f"{root}/{file.relative_to(tmp_path)}": file.read_bytes() for file in files_in(tmp_path)})
    url = f"memory:/{Path(root, path.relative_to(tmp_path))}"
    try:
        if case.format == "orbax":
            with pytest.raises(tql.TensorQLError, match="local folder only"):
                open_source(url)
        else:
            assert_reads_as(url, case.named(small_model()))
    finally:
        memory.rm(root, recursive=True)
