"""These are arrays for a format to write, and a comparison of what is read back with them."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401  It gives numpy the names of bfloat16 and float8.
import numpy as np

from tensorql.core.boxes import Shape, whole
from tensorql.core.dtypes import Array
from tensorql.core.tensor import Tensor
from tensorql.formats.source import open_source

Arrays = Mapping[str, Array]


def require(condition: object, failure: str) -> None:
    """Raise unless `condition` holds. pytest explains `assert` only in test files, and `-O` removes it."""
    if not condition:
        raise AssertionError(failure)


def random_array(dtype: Any, shape: Shape, seed: int = 0) -> Array:
    rng = np.random.default_rng(seed)
    dtype = np.dtype(dtype)
    if dtype.kind in "biu" or "int" in dtype.name:
        return rng.integers(-100, 100, shape).astype(np.int64).astype(dtype)
    parts = rng.standard_normal((2, *shape)) * 2
    return np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def values(tensor: Tensor) -> Array:
    return tensor.dtype.to_numpy(np.asarray(tensor.read(whole(tensor.shape))))


def read_all(source: object) -> dict[str, Array | str]:
    """Return each tensor by its label, or the reason why it cannot be decoded."""
    snapshot = open_source(source)
    catalog = snapshot.catalog
    problems = snapshot.catalog.column("problem")
    return {catalog.label(row): problems[row] or values(snapshot.tensor(row)) for row in range(len(catalog))}


def assert_same(actual: Any, expected: Any, name: str = "") -> None:
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    expected = expected if expected.dtype.isnative else expected.astype(expected.dtype.newbyteorder("="))
    read, written = (f"{array.dtype} {list(array.shape)}" for array in (actual, expected))
    require(read == written, f"'{name}' was written as {written}, and reads as {read}")
    require(actual.tobytes() == expected.tobytes(), f"'{name}' reads as other values than were written")


def assert_reads_as(source: object, expected: Arrays) -> None:
    """Check for the same names, types, shapes and bits, by every way of reading: whole, boxes, ranges and
    extents.
    """
    snapshot = open_source(source)
    rng = np.random.default_rng(0)
    catalog = snapshot.catalog
    extents = snapshot.extents
    names = [catalog.label(row) for row in range(len(catalog))]
    require(sorted(names) == sorted(expected), f"the tensors are {sorted(names)}, not {sorted(expected)}")
    for row, name in enumerate(names):
        tensor: Tensor = pickle.loads(pickle.dumps(snapshot.tensor(row)))
        array = np.asarray(expected[name])
        to_numpy = tensor.dtype.to_numpy
        listed = catalog.dtype(row), catalog.shape[row]
        require(listed == (tensor.dtype, tensor.shape), f"the catalog's '{name}' is not the tensor's")
        assert_same(values(tensor), array, name)
        for _ in range(3):
            box = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in array.shape)
            assert_same(to_numpy(np.asarray(tensor.read(box))), array[box], name)
            start, stop = sorted(rng.integers(0, array.size + 1, 2).tolist())
            assert_same(to_numpy(tensor.read_flat(start, stop)), array.reshape(-1)[start:stop], name)
        if extents.blob[row] >= 0 and array.size:
            data = extents.blobs[extents.blob[row]].read(int(extents.offset[row]), int(catalog.nbytes[row]))
            assert_same(to_numpy(np.frombuffer(data, tensor.dtype.storage)), array.reshape(-1), name)
