"""A sketch holds a tensor in 4 KiB, as eight CountSketches of 64 buckets, to estimate its distance to
another.

Each element is added, with a random sign, to one random bucket of each sketch. That is linear, so the
difference of two tensors' projections is the projection of their difference, whose length it preserves.
The seed and the layout are part of the baseline format.
"""

from __future__ import annotations

import math

import numpy as np
from xxhash import xxh3_64

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor

REPEATS = 8
BUCKETS = 64
_SEED = 20_011
_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class Sketch:
    dtype: DType
    shape: Shape
    n_nan: int
    n_inf: int
    l2: float
    """`l2` is the norm of the finite values, which are also what the projections hold."""
    digest: str
    nonfinite_digest: str
    """`nonfinite_digest` is the digest of where the NaNs and the infinities of each sign are."""
    projections: Array
    n_zero_rows: int | None = None
    """Rows lie along the last axis, and each element of a vector is one. Some baselines lack the count."""

    def distance(self, other: Sketch) -> float:
        """Estimate the norm of the difference."""
        with np.errstate(all="ignore"):
            return _norm(self.projections - other.projections) / math.sqrt(REPEATS)


def sketch_of(tensor: Tensor) -> Sketch:
    # numpy keeps the raw stream of a bit generator the same in every release, unlike its distributions.
    streams = [np.random.PCG64([_SEED, part]) for part in range(2)]
    digest = xxh3_64()
    places = [xxh3_64(), xxh3_64()]
    sums = np.zeros((REPEATS, 2 * BUCKETS))
    l2 = 0.0
    n_nan = 0
    n_inf = 0
    rows = _ZeroRows(tensor.shape)
    with np.errstate(all="ignore"):
        for start in range(0, tensor.numel, _CHUNK):
            stored = np.ascontiguousarray(tensor.read_flat(start, min(start + _CHUNK, tensor.numel)))
            digest.update(stored.view(np.uint8).data)
            values = tensor.dtype.decode(stored)
            rows.add(start, values)
            parts = [values.real, values.imag] if tensor.dtype.kind == "complex" else [values]
            for part, stream, place in zip(parts, streams, places):
                part = part.astype(np.float64)
                if len(broken := np.flatnonzero(~np.isfinite(part))):
                    signs = np.nan_to_num(np.sign(part[broken])).astype(np.int64)
                    place.update((3 * (start + broken) + signs).astype("<i8").tobytes())
                    n_nan = n_nan + int((signs == 0).sum())
                    n_inf = n_inf + int((signs != 0).sum())
                    part[broken] = 0
                l2 = math.hypot(l2, _norm(part))
                draws = stream.random_raw(len(part)).astype("<u8", copy=False).view(np.uint8)
                for repeat, cells in enumerate((draws % (2 * BUCKETS)).reshape(REPEATS, -1)):
                    sums[repeat] += np.bincount(cells, part, 2 * BUCKETS)
        projections = sums[:, :BUCKETS] - sums[:, BUCKETS:]
    where = xxh3_64(places[0].digest() + places[1].digest()).hexdigest()
    return Sketch(
        tensor.dtype, tensor.shape, n_nan, n_inf, l2, digest.hexdigest(), where, projections, rows.count
    )


class _ZeroRows:
    """This counts the rows that hold only zeros, from values that come in C order."""

    def __init__(self, shape: Shape) -> None:
        self._width = max(shape[-1], 1) if len(shape) > 1 else 1
        self._last_filled = -1
        self.count = math.prod(shape) // self._width

    def add(self, start: int, values: Array) -> None:
        filled = (start + np.flatnonzero(values)) // self._width
        if len(filled):
            self.count -= int(np.count_nonzero(np.diff(filled, prepend=self._last_filled)))
            self._last_filled = int(filled[-1])


def _norm(values: Array) -> float:
    """Return the norm by way of scaled values, since the squares of float64 values can leave its range."""
    largest = float(np.abs(values).max())
    return largest * math.sqrt(np.square(values / largest).sum()) if largest else 0.0
