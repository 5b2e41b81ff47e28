import io
import zipfile

import numpy as np
import pytest
from support.formats import assert_reads_as, random_array, read_all, write_npz

import tensorql as tql
from tensorql.formats.source import open_source
from tensorql.io import zips


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i8", ">c8", ">f2"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_any_order_of_bytes_and_axes_equals_its_plain_twin(tmp_path, dtype, order, version):
    plain = random_array(np.dtype(dtype).newbyteorder("="), (3, 4, 5))
    with open(tmp_path / "w.npy", "wb") as file:
        np.lib.format.write_array(file, plain.astype(dtype, order=order), version)
    assert_reads_as(tmp_path / "w.npy", {"w": plain})
    assert [row["status"] for row in tql.diff(tmp_path / "w.npy", {"w": plain}).rows] == ["equal"]


def test_a_type_that_numpy_lost_is_not_guessed(tmp_path):
    arrays = {name: random_array(name, (4,)) for name in ("bfloat16", "float8_e5m2")}
    path = write_npz(tmp_path, arrays)
    assert_reads_as(path, {**arrays, "bfloat16": arrays["bfloat16"].view(np.uint16)})
    assert "'bfloat16' without a type" in open_source(path).warnings[0]
    view = "($file | map 'bfloat16' to bitcast(x, 'bfloat16'))"
    assert (
        tql.connect(tmp_path / "store")
        .query(f"diff {view} $live expect bitwise", file=path, live=arrays)
        .passed
    )


def test_objects_text_and_records_are_unchecked(tmp_path):
    arrays = {
        "o": np.array([{}, 1], object),
        "t": np.array(["ab"]),
        "r": np.zeros(2, "f4,i2"),
        "w": np.ones(1),
    }
    path = write_npz(tmp_path, arrays)
    assert read_all(path)["o"] == "it holds pickled objects"
    statuses = {row["name"]: row["status"] for row in tql.diff(path, path).rows}
    assert statuses == {"o": "unchecked", "t": "unchecked", "r": "unchecked", "w": "equal"}


def test_an_archive_may_be_empty_or_hold_other_files(tmp_path):
    assert read_all(write_npz(tmp_path, {})) == {}
    np.save(data := io.BytesIO(), np.ones(2))
    with zipfile.ZipFile(tmp_path / "y.npz", "w") as archive:
        archive.writestr("notes.txt", "x")
        archive.writestr("dir/W.NPY", data.getvalue())
    assert_reads_as(tmp_path / "y.npz", {"dir/W": np.ones(2)})
    assert "'notes.txt'" in open_source(tmp_path / "y.npz").warnings[0]


@pytest.mark.parametrize("order", ["forwards", "backwards", "shuffled"])
def test_a_deflated_member_is_inflated_only_a_few_times_over(tmp_path, monkeypatch, order):
    array, step = np.arange(1 << 22, dtype=np.float64) // 1000, 1 << 16
    tensor = open_source(write_npz(tmp_path, {"w": array}, np.savez_compressed)).tensor(0)
    inflated, inflate = [], zips.Inflated._inflate
    monkeypatch.setattr(
        zips.Inflated, "_inflate", lambda *given: inflated.append(len(piece := inflate(*given))) or piece
    )
    starts = np.arange(0, array.size, step)
    starts = {"forwards": starts, "backwards": starts[::-1]}.get(
        order, np.random.default_rng(0).permutation(starts)
    )
    for start in starts.tolist():
        assert np.array_equal(tensor.read_flat(start, start + step), array[start : start + step])
    assert sum(inflated) <= (1.01 if order == "forwards" else 3) * array.nbytes
    assert max(inflated) <= 1 << 20


def test_damage_that_still_inflates_is_caught_by_the_checksum(tmp_path):
    np.save(data := io.BytesIO(), np.zeros(1000))
    with zipfile.ZipFile(path := tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr("w.npy", data.getvalue())
    damaged = bytearray(path.read_bytes())
    damaged[4000] = 1
    path.write_bytes(damaged)
    with pytest.raises(tql.TensorQLError, match="x.npz': a compressed member is damaged"):
        read_all(path)
