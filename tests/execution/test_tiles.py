"""Masks, `per axis`, pictures and strided reads, against numpy on random shapes and memory orders."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tensorql as tql
from tensorql.core.dtypes import FLOAT32
from tensorql.core.tensor import ByteTensor, flattened
from tensorql.io.local_file import LocalFile
from tensorql.jit.policy import kernel_setting

SHAPES = [(5, 7), (3, 4, 5), (2, 3, 5, 7), (401, 523), (3, 300, 211), (2, 150_001)]


def scrambled(random, array):
    """The same values in another memory order."""
    order = random.permutation(array.ndim)
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kernel", ["numpy", "compiled"])
def test_mask_and_per_axis(shape, kernel):
    random = np.random.default_rng(len(shape))
    r, a = random.integers(-9, 9, (2, *shape)).astype(np.float32)
    db = tql.connect()
    db.execute(f"set kernel = {kernel}")
    for masked in (False, True):
        mask_axes = random.permutation(len(shape))[: random.integers(1, 3)].tolist()
        mask = random.random([shape[axis] for axis in mask_axes]) < (0.8 if masked else 2)
        keep = mask[tuple(np.indices(shape)[axis] for axis in mask_axes)]
        axes = [axis for axis in random.permutation(len(shape))[:2].tolist() if shape[axis] < 1000]
        axes = axes[: 1 if len(shape) == 2 or shape[1] == 300 else 2]
        rows = db.query(
            f"diff $r $a where name = 'x' with mask='m', mask_axes=$mask_axes per axis {str(axes)[1:-1]} "
            "select index, max_abs, n_compared, worst_index, act_mean",
            r={"x": scrambled(random, r), "m": mask},
            a={"x": scrambled(random, a)},
            mask_axes=mask_axes,
        ).rows
        assert len(rows) == np.prod([shape[axis] for axis in axes])
        for row in rows[:: max(1, len(rows) // 15)]:
            chosen = keep.copy()
            for axis, index in zip(axes, np.atleast_1d(row["index"])):
                chosen &= np.indices(shape, sparse=True)[axis] == index
            error = np.where(chosen, np.abs(a - r), -1)
            assert row["n_compared"] == chosen.sum()
            if chosen.any():
                assert row["max_abs"] == error.max()
                assert row["worst_index"] == list(np.unravel_index(error.argmax(), shape))
                assert row["act_mean"] == pytest.approx(a[chosen].mean(dtype=float))


@pytest.mark.parametrize("shape", SHAPES)
def test_worst_hist_and_heatmap(shape):
    random = np.random.default_rng(0)
    r, a = random.integers(-999, 999, (2, *shape)).astype(np.float32)
    db, sides, error = tql.connect(), {"r": r, "a": scrambled(random, a)}, np.abs(a - r)
    order = np.argsort(-error.reshape(-1), kind="stable")[:25]
    assert [row["index"] for row in db.query("worst $r $a limit 25", **sides)] == np.transpose(
        np.unravel_index(order, shape)
    ).tolist()
    assert [row["count"] for row in db.query("hist $a", **sides)] == np.histogram(a.astype(float), 20)[
        0
    ].tolist()
    counts = np.histogram(error.astype(float), 7, (0, float(error.max())))[0]
    assert [row["count"] for row in db.query("hist $r $a with bins=7", **sides)] == counts.tolist()
    cells = db.query("heatmap $r $a with bins=4", **sides).rows
    plane = error.reshape(-1, *shape[-2:]).max(0)
    for axis, edge in enumerate(("row", "col")):
        plane = np.maximum.reduceat(plane, sorted({cell[edge] for cell in cells}), axis)
    assert [cell["max_abs"] for cell in cells] == plane.reshape(-1).tolist()


def test_any_box_of_any_strides():
    random, values = np.random.default_rng(0), np.arange(3_000_000, dtype=np.float32)
    values.tofile("values")
    for _ in range(150):
        shape = tuple(random.choice([1, 3, 40, 300], random.integers(0, 3)).tolist())
        strides = tuple(random.choice([0, 1, 2, 300, 1000, 4000], len(shape)).tolist())
        tensor = ByteTensor(FLOAT32, shape, LocalFile.at("values"), 8, strides)
        whole = as_strided(values[2:], shape, [4 * stride for stride in strides])
        box = tuple(slice(*sorted(random.integers(0, size + 1, 2).tolist())) for size in shape)
        np.testing.assert_array_equal(tensor.read(box), whole[box])
        start, stop = sorted(random.integers(0, whole.size + 1, 2).tolist())
        np.testing.assert_array_equal(tensor.read_flat(start, stop), whole.reshape(-1)[start:stop])


def test_a_mask_fits_the_reference_shape_also_when_only_the_actual_is_read():
    values = np.arange(6.0)
    ref, act = {"x": values.reshape(2, 3), "m": np.array([1, 0, 1])}, {"x": values}
    query = "diff $r $a where name = 'x' with mask='m', shapes='flat'"
    db, sides = tql.connect(), {"r": "r.npz", "a": "a.npz"}
    np.savez("r.npz", **ref), np.savez("a.npz", **act)
    # The `let` keeps the two from sharing one scan.
    first, _, result = db.execute(f"{query}; let r = $r; {query} select act_n_zero, act_l2", **sides)
    assert first.rows[0]["status"] == "equal"
    assert result.rows == [{"act_n_zero": 1, "act_l2": pytest.approx(np.linalg.norm([0, 2, 3, 5]))}]
    assert result.summary["bytes_read"] == values.nbytes


@pytest.mark.parametrize("shape", [(512, 256), (3, 64, 128), (2, 17, 64), (2, 3, 64, 64)])
def test_a_transpose_whose_columns_lie_a_power_of_two_apart(shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).swapaxes(-1, -2)
    assert np.array_equal(flattened(array), array.reshape(-1))


@pytest.mark.parametrize("kernel", ["compiled", "numpy"])
def test_rows_that_lie_apart_in_a_file_and_one_past_its_end(tmp_path, kernel):
    data = np.random.default_rng(0).integers(0, 256, (100, 50), np.uint8)
    data.tofile(tmp_path / "data")
    file, rows = LocalFile.at(str(tmp_path / "data")), np.zeros((100, 20), np.uint8)
    with kernel_setting(kernel):
        file.read_rows(np.arange(100) * 50 + 30, rows)
    assert np.array_equal(rows, data[:, 30:])
    with pytest.raises(tql.TensorQLError, match="truncated"), kernel_setting(kernel):
        file.read_rows(np.arange(100) * 50 + 31, rows)
