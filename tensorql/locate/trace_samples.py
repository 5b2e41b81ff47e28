"""A few values of each step of a run tell how near it is to each step of another run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from tensorql.core.boxes import BLOCK, Shape, c_strides, long_sizes
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import distances
from tensorql.io.local_file import reading
from tensorql.locate.axis_order import AxisOrder, orders_of
from tensorql.trace.graph import first_rows
from tensorql.trace.parts import MASK_FILL

RESEMBLES = 0.9
"""Unrelated tensors are about 1.4 apart."""

_SAMPLE = 512
_LEAST_VALUES = 4
_PIECE = 8 * BLOCK
_CLEARLY_NEARER = 0.8


@dataclass(frozen=True, eq=False)
class StepSample:
    shape: Shape
    values: Array
    """`values` has a row for each of `orders_of(shape)`, from places that all tensors of this size share."""
    fingerprint: Hashable
    """Tensors that hold the same values, in any order, have the same `fingerprint`."""


def sample_steps(trace: Snapshot, names: Sequence[str], sizes: Collection[int]) -> list[StepSample | None]:
    """Give None for a step whose values cannot identify it, or whose size is not among `sizes`."""
    catalog = trace.catalog
    rows = first_rows(catalog)
    usable = catalog.readable & (catalog.numel >= _LEAST_VALUES) & np.isin(catalog.numel, list(sizes))
    is_input = (catalog.column("kind") == "input") & catalog.by_dtype(lambda dtype: dtype.kind == "int")
    usable &= is_input | catalog.by_dtype(lambda dtype: dtype.kind == "float")
    with reading():
        return [_sample(trace.tensor(rows[n])) if n in rows and usable[rows[n]] else None for n in names]


def _sample(tensor: Tensor) -> StepSample | None:
    places = _places(tensor.shape)
    values = np.empty(places.shape, np.float32)
    total = 0
    mixed = 0
    for start in range(0, tensor.numel, _PIECE):
        stored = tensor.read_flat(start, min(tensor.numel, start + _PIECE))
        piece = tensor.dtype.decode(stored).astype(np.float32, copy=False)
        inside = (places >= start) & (places < start + _PIECE)
        values[inside] = piece[places[inside] - start]
        bits = piece.view(np.uint32)
        total += int(bits.sum(dtype=np.uint64))
        mixed ^= int(np.bitwise_xor.reduce(bits))
    lowest = values[0].min()
    if lowest <= MASK_FILL and 1 < (values[0] == lowest).sum() < len(values[0]):
        return None  # Masked scores all look alike, and each library has its own fill.
    is_telling = np.isfinite(values[0]).all() and lowest < values[0].max()
    return StepSample(tensor.shape, values, (tensor.numel, total, mixed) if is_telling else object())


@lru_cache(maxsize=256)
def _places(shape: Shape) -> Array:
    numel = prod(shape)
    strides = c_strides(shape)
    listed = np.random.default_rng(0).choice(numel, min(numel, _SAMPLE), replace=False)
    places: list[Array] = [listed]
    for order in orders_of(shape)[1:]:
        indices = np.unravel_index(listed, [shape[axis] for axis in order])
        places.append(np.array([strides[axis] for axis in order]) @ np.stack(indices))
    return np.stack(places)


def distance_table(reference: Sequence[StepSample | None], port: Sequence[StepSample | None]) -> Array:
    """Return the distance of each two steps in the layout that fits best, or infinity if none fits."""
    table = np.full((len(reference), len(port)), np.inf, np.float32)
    of_port = _by_shape(port)
    for shape, (rows, ours) in _by_shape(reference).items():
        for other, (columns, theirs) in of_port.items():
            if prod(shape) == prod(other):
                nearest = np.full((len(rows), len(columns)), np.inf)
                for own, their in _layouts(shape, other):
                    np.minimum(nearest, _distances(ours[:, own], theirs[:, their]), out=nearest)
                table[np.ix_(rows, columns)] = nearest
    return table


def best_layout(reference: StepSample, port: StepSample, usual: Collection[AxisOrder] = ()) -> AxisOrder:
    """The values decide. Where they are unrelated, the `usual` layouts do, and then the shapes."""
    ours = orders_of(reference.shape)
    theirs = orders_of(port.shape)
    found = {
        AxisOrder(ours[own], theirs[their]): _distances(reference.values[None, own], port.values[None, their])
        for own, their in _layouts(reference.shape, port.shape)
    }
    gaps = {layout: float(distance[0, 0]) for layout, distance in found.items()}
    if min(gaps.values()) < _CLEARLY_NEARER * max(gaps.values()):
        return min(gaps, key=gaps.__getitem__)
    return max(gaps, key=lambda layout: (layout in usual, layout.keeps_axes(reference.shape, port.shape)))


def _layouts(reference: Shape, port: Shape) -> list[tuple[int, int]]:
    """Return places in `orders_of` each shape. One side at a time is reordered."""
    of_port = [(0, at) for at in range(len(orders_of(port)))]
    if sorted(long_sizes(reference)) == sorted(long_sizes(port)):
        return of_port
    return [*of_port, *((at, 0) for at in range(1, len(orders_of(reference))))]


def _distances(reference: Array, port: Array) -> Array:
    return distances(reference.astype(np.float64), port.astype(np.float64))


def _by_shape(samples: Sequence[StepSample | None]) -> dict[Shape, tuple[list[int], Array]]:
    groups: dict[Shape, dict[int, Array]] = {}
    for at, sample in enumerate(samples):
        if sample:
            groups.setdefault(sample.shape, {})[at] = sample.values
    return {shape: (list(group), np.stack(list(group.values()))) for shape, group in groups.items()}
