"""Finds the order of shuffled rows from a short fingerprint of each."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from math import prod, sqrt

import numpy as np

from tensorql.core.boxes import BLOCK, box_shape, tile_shape, tiles
from tensorql.core.dtypes import Array
from tensorql.core.task import check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import PairSample, median, norm
from tensorql.diagnose.hypothesis import Repair
from tensorql.views.operations.derived import moving_axis

MAX_ROWS = 1 << 16
"""A longer list of positions would not fit in a script."""

_WIDTH = 16
_N_PROBES = 32
_NEAR = 0.3
"""Of the typical distance between two rows' fingerprints."""
_GAIN = 3
_ROWS_AT_ONCE = 256
_MAX_SLICES = 8
_MAX_GROUPS = 1024


def permuted_rows(ref: Tensor, act: Tensor) -> Iterator[Repair]:
    for axis, size in enumerate(ref.shape):
        if not 2 <= size <= MAX_ROWS:
            continue
        order = (
            _sorted_match(ref, act) if size == ref.numel else _match(_prints(ref, axis), _prints(act, axis))
        )
        if order is not None and (n_moved := int((order != np.arange(size)).sum())):
            detail = f"{n_moved:,} of the {size:,} slices along axis {axis} are in another order"
            yield Repair(_template(order, axis, ref.shape), detail, must_match=ref.numel < _WIDTH * size)


def _sorted_match(ref: Tensor, act: Tensor) -> Array | None:
    """Any two sorted vectors of like values lie close together, so nothing short of equality counts."""
    sides = [tensor.dtype.decode(tensor.read_flat(0, tensor.numel)) for tensor in (ref, act)]
    if ref.dtype.kind == act.dtype.kind == "float":
        narrow = PairSample.of(sides[0].astype(float), sides[1].astype(float), ref.dtype, act.dtype).precision
        sides = [narrow.decode(narrow.encode(values)) for values in sides]
    moved = np.flatnonzero(sides[0] != sides[1])
    from_ref, from_act = (moved[np.argsort(values[moved], kind="stable")] for values in sides)
    if not np.array_equal(sides[0][from_ref], sides[1][from_act], equal_nan=True):
        return None
    order = np.arange(ref.numel)
    order[from_ref] = from_act
    return order


def _prints(tensor: Tensor, axis: int) -> Array:
    """Fixed random projections of each slice, freed of any scale and offset common to all."""
    shape = tensor.shape
    others = [other for other in range(len(shape)) if other != axis]
    rng = np.random.default_rng(0)
    # Weights that are a product over axes and repeat after a prime need no table as large as a slice.
    weights = {other: rng.standard_normal((min(shape[other], 8191), _WIDTH)) for other in others}
    prints = np.zeros((shape[axis], _WIDTH))
    tile = list(tile_shape(shape, 4 * BLOCK, [moving_axis(tensor)]))
    while prod(tile) // tile[axis] * _WIDTH > 4 * BLOCK:
        longest = max(others, key=tile.__getitem__)
        tile[longest] = -(-tile[longest] // 2)
    for box in tiles(shape, tuple(tile)):
        check_cancelled()
        values = np.moveaxis(tensor.dtype.decode(tensor.read(box)).real, axis, 0).astype(float)
        values[~np.isfinite(values)] = 0
        mixed = np.ones((1, _WIDTH))
        for other in others:
            own = weights[other].take(range(box[other].start, box[other].stop), 0, mode="wrap")
            mixed = (mixed[:, None] * own).reshape(-1, _WIDTH)
        prints[box[axis]] += values.reshape(box_shape(box)[axis], -1) @ mixed
    prints -= prints.mean(0)
    return np.asarray(prints / (np.sqrt(np.square(prints).sum(1).mean()) or 1.0))


def _nearest(wanted: Array, offered: Array) -> tuple[Array, Array]:
    best = (np.square(offered).sum(1) - 2 * wanted @ offered.T).argmin(1)
    return best, np.linalg.norm(wanted - offered[best], axis=1)


def _match(ref: Array, act: Array) -> Array | None:
    """For each row of the reference, the row of the actual that holds it."""
    count = len(ref)
    probes = ref[:: max(1, count // _N_PROBES)][:_N_PROBES]
    misses, if_negated = (_nearest(probes, side)[1] for side in (act, -act))
    misses, act = (if_negated, -act) if 2 * norm(if_negated) < norm(misses) else (misses, act)
    noise, in_place = median(misses), np.linalg.norm(ref - act, axis=1)
    farthest = np.argsort(in_place)[-_N_PROBES:]
    if not (noise <= _NEAR and _GAIN * noise * sqrt(count) < norm(in_place)):
        return None
    if not _GAIN * norm(_nearest(ref[farthest], act)[1]) < norm(in_place[farthest]):
        return None
    # Sorted by one coordinate, a row lies near its counterpart, so each is compared with a window only.
    from_ref, from_act = np.argsort(ref[:, 0], kind="stable"), np.argsort(act[:, 0], kind="stable")
    distinct = from_act[np.unique(act[from_act, 0].round(9), return_index=True)[1]]
    keys, reach = act[distinct, 0], _ROWS_AT_ONCE + int(count * min(4 * noise, 0.05))
    order, distance = np.empty(count, np.int64), np.empty(count)
    for start in range(0, count, _ROWS_AT_ONCE):
        check_cancelled()
        rows = from_ref[start : start + _ROWS_AT_ONCE]
        first = int(np.searchsorted(keys, ref[rows[0], 0]))
        window = distinct[max(0, first - reach) : first + _ROWS_AT_ONCE + reach]
        best, distance[rows] = _nearest(ref[rows], act[window])
        order[rows] = window[best]
    stays = in_place <= 2 * distance + 1e-7
    order[stays], distance[stays] = np.flatnonzero(stays), -1
    # Duplicate rows all claim one counterpart. The closest keeps it, and the rest pair up in sorted order.
    closest_first = np.argsort(distance, kind="stable")
    settled, taken = np.zeros(count, bool), np.zeros(count, bool)
    settled[closest_first[np.unique(order[closest_first], return_index=True)[1]]] = True
    taken[order[settled]] = True
    order[from_ref[~settled[from_ref]]] = from_act[~taken[from_act]]
    return order if _GAIN * np.linalg.norm(ref - act[order]) < norm(in_place) else None


def _template(order: Array, axis: int, shape: tuple[int, ...]) -> str:
    """The shortest way to write this order: reversed, as slices, as regrouped blocks, or as a list."""
    size, before = len(order), ":, " * axis
    if (order == np.arange(size)[::-1]).all():
        return f"{{x}}[{before}::-1]"
    edges = [0, *(np.flatnonzero(np.diff(order) != 1) + 1).tolist(), size]
    if len(edges) - 1 > 4:
        block = edges[1]
        groups = int(order[block]) // block
        if 1 < groups <= _MAX_GROUPS and size % (groups * block) == 0:
            grid = [size // (groups * block), groups, block]
            if (np.arange(size).reshape(grid).swapaxes(0, 1).reshape(-1) == order).all():
                axes = list(range(len(shape) + 2))
                axes[axis : axis + 2] = axis + 1, axis
                split = [*shape[:axis], *grid, *shape[axis + 1 :]]
                return f"reshape(permute(reshape({{x}}, {split}), {axes}), {list(shape)})"
    if len(edges) - 1 <= _MAX_SLICES and size > 4 * len(edges):
        slices = [f"{{x}}[{before}{order[start]}:{order[stop - 1] + 1}]" for start, stop in pairwise(edges)]
        return f"concat({', '.join(slices)}, axis={axis})"
    return f"take({{x}}, [{','.join(map(str, order.tolist()))}], axis={axis})"
