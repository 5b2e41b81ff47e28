"""Plan how `mask` and `per axis` cut each tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import product
from math import prod

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.catalog import NULL, codes_of, objects
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, did_you_mean, some_of
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.core.units import counted
from tensorql.planner.options import Options
from tensorql.planner.parameters import ACTIVATION_KINDS, model_state
from tensorql.relational.join import Join

MAX_AXIS_ROWS = 2_000_000


@dataclass(frozen=True)
class Mask:
    tensor: Tensor
    axes: tuple[int, ...]
    """`axes` holds the axis of the masked tensor that each axis of the mask lies along."""

    def excluded(self, box: Box) -> Array:
        zero = self.tensor.dtype.decode(self.tensor.read(tuple(box[axis] for axis in self.axes))) == 0
        others = [axis for axis in range(len(box)) if axis not in self.axes]
        in_order = np.transpose(zero, np.argsort(self.axes))
        return np.broadcast_to(np.expand_dims(in_order, others), box_shape(box))


@dataclass(frozen=True, eq=False)
class Slices:
    """`Slices` describe the rows of a join that have a mask or axes. The others are taken whole."""

    identity: Hashable
    masks: dict[int, Mask]
    mask_rows: list[int]
    """`mask_rows` holds the rows of the reference that serve as masks."""
    axes: dict[int, tuple[int, ...]]
    counts: Array
    """`counts` says how many result rows each row of the join gives."""

    def indices(self, rows: Array, shapes: Array) -> Array:
        """Return the `index` column."""
        found: list[object] = []
        for row in rows.tolist():
            ranges = [range(shapes[row][axis]) for axis in self.axes.get(row, ())]
            if len(ranges) == 1:
                found.extend(ranges[0])
            else:
                found.extend(product(*ranges) if ranges else [None])
        return objects(found)


def plan_slices(
    join: Join, rows: Array, options: Options, per_axis: tuple[int, ...], warnings: list[str]
) -> Slices | None:
    """`rows` are those whose values get compared."""
    if options.mask is None and not per_axis:
        return None
    shapes = join.catalog.shape
    counts = np.ones(len(join), np.int64)
    axes = {}
    for row in rows.tolist() if per_axis else ():
        if (found := _resolved(per_axis, shapes[row])) is not None and 0 not in shapes[row]:
            axes[row] = found
            counts[row] = prod(shapes[row][axis] for axis in found)
    if counts[rows].sum(dtype=float) > max(MAX_AXIS_ROWS, len(rows)):
        message = f"'per axis' would give {counts[rows].sum():,} rows; the limit is {MAX_AXIS_ROWS:,}"
        raise TensorQLError(message, hints=["narrow it with 'where'"])
    if per_axis:
        uncut = [row for row in rows.tolist() if row not in axes]
        _warn(warnings, join, uncut, "without such an axis: one row each")
    masks, mask_rows = _masks(join, rows, options, warnings) if options.mask is not None else ({}, [])
    return Slices((options.mask, options.mask_axes, per_axis, rows.tobytes()), masks, mask_rows, axes, counts)


def _warn(warnings: list[str], join: Join, rows: list[int], what: str) -> None:
    if rows:
        warnings.append(
            f"{counted(len(rows), 'tensor')} {what} ({some_of(join.catalog.name[rows].tolist())})"
        )


def _resolved(axes: tuple[int, ...], shape: Shape) -> tuple[int, ...] | None:
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        return None
    resolved = tuple(axis % len(shape) for axis in axes)
    return resolved if len(set(resolved)) == len(axes) else None


def _masks(
    join: Join, rows: Array, options: Options, warnings: list[str]
) -> tuple[dict[int, Mask], list[int]]:
    catalog = join.ref.catalog
    candidates = np.flatnonzero(catalog.name == options.mask)
    if not len(candidates):
        hints = did_you_mean(str(options.mask), catalog.name[:20_000].tolist())
        raise TensorQLError(f"the reference has no tensor '{options.mask}' to use as a mask", hints=hints)
    coordinates = [codes_of(catalog.optional[key]) for key in catalog.coordinates]
    masks = {}
    used = {int(candidates[0]): None} if len(candidates) == 1 else {}
    unfit = []
    is_state = join.of_side("ref", model_state(catalog), False)
    if not join.one_sided:  # The actual may know a kind that the reference does not.
        act_kinds = join.of_side("act", join.act.catalog.column("kind"), None)
        is_state |= np.array([kind not in (None, *ACTIVATION_KINDS) for kind in act_kinds], bool)
    spared = []
    for row in rows.tolist():
        own = join.ref_rows[row]
        fitting = candidates
        for column in coordinates:
            fitting = fitting[(column[fitting] == column[own]) | (column[fitting] == NULL)]
        if own in candidates:
            continue  # Under its own mask, a mask that differs would pass.
        axes = None
        if len(fitting):
            axes = _placement(catalog.shape[fitting[0]], catalog.shape[own], options.mask_axes)
        if axes is None:
            unfit.append(row)
        elif is_state[row]:
            spared.append(row)
        else:
            masks[row] = Mask(join.ref.tensor(int(fitting[0])), axes)
            used[int(fitting[0])] = None
    _warn(warnings, join, unfit, "that the mask does not fit in exactly one way: taken whole")
    _warn(warnings, join, spared, "that may be weights or other state, which no mask covers: taken whole")
    return masks, list(used)


def _placement(mask: Shape, shape: Shape, given: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if given is not None:
        if len(given) != len(mask):
            raise TensorQLError(
                f"mask_axes must name one axis for each of the mask's, whose shape is {list(mask)}"
            )
        axes = _resolved(given, shape)
        return axes if axes is not None and tuple(shape[axis] for axis in axes) == mask else None
    ways: dict[Shape, tuple[int, ...]] = {}
    for axes in _fits(mask, shape, 0):
        ways[tuple(axis for axis in axes if shape[axis] > 1)] = axes
        if len(ways) > 1:
            return None
    return next(iter(ways.values()), None)


def _fits(mask: Shape, shape: Shape, first_axis: int) -> Iterator[tuple[int, ...]]:
    if not mask:
        yield ()
        return
    places = [axis for axis in range(first_axis, len(shape) - len(mask) + 1) if shape[axis] == mask[0]]
    for axis in places[:1] if mask[0] == 1 else places:
        yield from ((axis, *rest) for rest in _fits(mask[1:], shape, axis + 1))
