"""A short fingerprint of each row shows the order of shuffled rows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from math import log2, prod

import numpy as np

from tensorql.answer import notes
from tensorql.core.boxes import BLOCK, Shape, box_shape, tile_shape, tiles
from tensorql.core.dtypes import Array
from tensorql.core.task import check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import PairSample, norm
from tensorql.diagnose.repairs import Repair
from tensorql.diagnose.score import ALIKE, FAR, FEW, GAIN, explains
from tensorql.views.operations.derived import moving_axis

MAX_ROWS = 1 << 16
"""A longer list of positions would not fit in a script."""

_WIDTH = 16
_N_PROBES = 32
_ROWS_AT_ONCE = 256
_WIDEST_WINDOW = 4096
_MAX_SLICES = 8


def permuted_rows(ref: Tensor, act: Tensor) -> Iterator[Repair]:
    for axis, size in enumerate(ref.shape):
        if not 2 <= size <= MAX_ROWS:
            continue
        if size == ref.numel:
            order = _sorted_match(ref, act)
        else:
            order = _match(_prints(ref, axis), _prints(act, axis), ref.numel // size)
        if order is not None and (n_moved := int((order != np.arange(size)).sum())):
            note = notes.RowsMoved(n_moved, size, axis)
            yield Repair("permuted_rows", _template(order, axis, ref.shape), note, n_moved * log2(size))


def _sorted_match(ref: Tensor, act: Tensor) -> Array | None:
    """Any two sorted vectors of like values lie close together, so nothing short of equality counts."""
    ours, theirs = (tensor.dtype.decode(tensor.read_flat(0, tensor.numel)) for tensor in (ref, act))
    if ref.dtype.kind == act.dtype.kind == "float":
        narrow = PairSample.of(ours.astype(float), theirs.astype(float), ref.dtype, act.dtype).precision
        ours = narrow.decode(narrow.encode(ours))
        theirs = narrow.decode(narrow.encode(theirs))
    moved = np.flatnonzero(ours != theirs)
    from_ref = moved[np.argsort(ours[moved], kind="stable")]
    from_act = moved[np.argsort(theirs[moved], kind="stable")]
    if not np.array_equal(ours[from_ref], theirs[from_act], equal_nan=True):
        return None
    order = np.arange(ref.numel)
    order[from_ref] = from_act
    return order


def _prints(tensor: Tensor, axis: int) -> Array:
    """Return fixed random projections of each slice, freed of any scale and offset common to all."""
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


def _match(ref: Array, act: Array, row_length: int) -> Array | None:
    """For each row of the reference, return the row of the actual that holds it."""
    count = len(ref)
    probes = ref[:: max(1, count // _N_PROBES)][:_N_PROBES]
    misses = _nearest(probes, act)[1]
    if GAIN * norm(if_negated := _nearest(probes, -act)[1]) < norm(misses):
        misses = if_negated
        act = -act
    in_place = np.linalg.norm(ref - act, axis=1)
    farthest = np.argsort(in_place)[-_N_PROBES:]
    if not FAR * np.min(_nearest(ref[farthest], act)[1] / in_place[farthest].clip(ALIKE)) < 1:
        return None
    if not FAR * (noise := float(np.median(misses))) < 1:
        return None
    order, distance = _nearest_in_windows(ref, act, min(_WIDEST_WINDOW, int(FEW * noise * count)))
    stays = in_place <= GAIN**2 * distance + ALIKE
    order[stays] = np.flatnonzero(stays)
    distance[stays] = -1
    # Equal rows all claim one counterpart. The closest keeps it, and the rest pair up in sorted order.
    closest_first = np.argsort(distance, kind="stable")
    settled = closest_first[np.unique(order[closest_first], return_index=True)[1]]
    left = np.setdiff1d(np.arange(count), settled)
    free = np.setdiff1d(np.arange(count), order[settled])
    order[left[np.argsort(ref[left, 0], kind="stable")]] = free[np.argsort(act[free, 0], kind="stable")]
    moved = np.flatnonzero(order != np.arange(count))
    after = float(np.linalg.norm(ref[moved] - act[order[moved]]))
    is_proven = explains(norm(in_place[moved]), after, len(moved) * row_length, len(moved) * log2(count))
    return order if is_proven else None


def _nearest_in_windows(ref: Array, act: Array, reach: int) -> tuple[Array, Array]:
    """Sorted by one coordinate, a row lies near its counterpart, so each is compared with a window only."""
    from_ref = np.argsort(ref[:, 0], kind="stable")
    distinct = np.unique(act[:, 0].round(9), return_index=True)[1]
    keys = act[distinct, 0]
    reach += _ROWS_AT_ONCE
    order = np.empty(len(ref), np.int64)
    distance = np.empty(len(ref))
    for start in range(0, len(ref), _ROWS_AT_ONCE):
        check_cancelled()
        rows = from_ref[start : start + _ROWS_AT_ONCE]
        first = int(np.searchsorted(keys, ref[rows[0], 0]))
        window = distinct[max(0, first - reach) : first + _ROWS_AT_ONCE + reach]
        best, distance[rows] = _nearest(ref[rows], act[window])
        order[rows] = window[best]
    return order, distance


def _template(order: Array, axis: int, shape: Shape) -> str:
    """Write this order in the shortest way: reversed, as regrouped blocks, as slices, or as a list."""
    size = len(order)
    before = ":, " * axis
    if (order == np.arange(size)[::-1]).all():
        return f"{{x}}[{before}::-1]"
    edges = [0, *(np.flatnonzero(np.diff(order) != 1) + 1).tolist(), size]
    n_runs = len(edges) - 1
    if n_runs > FEW and (regrouped := _regrouped(order, edges[1], axis, shape)):
        return regrouped
    if n_runs <= _MAX_SLICES and size > FEW * len(edges):
        slices = [f"{{x}}[{before}{order[start]}:{order[stop - 1] + 1}]" for start, stop in pairwise(edges)]
        return f"concat({', '.join(slices)}, axis={axis})"
    return f"take({{x}}, [{','.join(map(str, order.tolist()))}], axis={axis})"


def _regrouped(order: Array, block: int, axis: int, shape: Shape) -> str | None:
    groups = int(order[block]) // block
    if groups < 2 or len(order) % (groups * block):
        return None
    grid = [len(order) // (groups * block), groups, block]
    if (np.arange(len(order)).reshape(grid).swapaxes(0, 1).reshape(-1) != order).any():
        return None
    axes = list(range(len(shape) + 2))
    axes[axis : axis + 2] = axis + 1, axis
    split = [*shape[:axis], *grid, *shape[axis + 1 :]]
    return f"reshape(permute(reshape({{x}}, {split}), {axes}), {list(shape)})"
