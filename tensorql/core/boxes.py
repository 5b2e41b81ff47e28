"""A box is an N-dimensional range of a tensor, and a fixed grid cuts a tensor into boxes."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Box = tuple[slice, ...]
"""A box has one slice for each axis, with plain bounds inside the tensor and no step."""

BLOCK = 1 << 17
"""A block, the unit of digests and aggregate states, has this many elements.

That is part of the store format.
"""

SLAB = 32 * BLOCK
"""Nothing asks a tensor for more than this many elements in one read."""


def long_sizes(shape: Sequence[int]) -> list[int]:
    """Return the shape without its axes of length 1."""
    return [size for size in shape if size != 1]


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def c_strides(shape: Shape) -> Shape:
    """Return the number of elements between neighbours along each axis, in C order."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def unravel(position: int, shape: Shape) -> list[int]:
    return [position // stride % size for stride, size in zip(c_strides(shape), shape)]


def flat_range(box: Box, shape: Shape) -> tuple[int, int] | None:
    """Return the C-order positions that `box` covers, if they have no gaps."""
    sizes = box_shape(box)
    outermost = next((axis for axis, size in enumerate(sizes) if size != 1), len(sizes))
    if sizes[outermost + 1 :] != shape[outermost + 1 :]:
        return None
    start = sum(part.start * stride for part, stride in zip(box, c_strides(shape)))
    return start, start + prod(sizes)


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the few boxes that hold C-order positions `start` to `stop`, in order."""
    if not shape:
        if start < stop:
            yield ()
        return
    strides = c_strides(shape)
    while start < stop:
        axis = next(n for n, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        index = unravel(start, shape)
        count = min(shape[axis] - index[axis], (stop - start) // strides[axis])
        outer = (slice(at, at + 1) for at in index[:axis])
        yield (*outer, slice(index[axis], index[axis] + count), *whole(shape[axis + 1 :]))
        start += count * strides[axis]


def tile_shape(shape: Shape, elements: int, fast_axes: Sequence[int] = ()) -> Shape:
    """Return a tile of at most `elements`, long on each of `fast_axes` and else contiguous in C order."""
    tile = [1] * len(shape)
    shortest_first = sorted(set(fast_axes), key=lambda axis: (shape[axis], axis))
    for done, axis in enumerate(shortest_first):
        room = elements // prod(tile)
        n_waiting = len(shortest_first) - done
        # The axes that still wait share the room equally, in powers of two.
        share = 1 << ((room.bit_length() - 1) // n_waiting)
        tile[axis] = max(1, min(shape[axis], share))
    for axis in reversed(range(len(shape))):
        tile[axis] = max(1, min(shape[axis], elements // (prod(tile) // tile[axis])))
    return tuple(tile)


def grid_shape(shape: Shape, tile: Shape) -> Shape:
    return tuple(-(-size // side) for size, side in zip(shape, tile))


def tile_at(shape: Shape, tile: Shape, number: int) -> Box:
    """Return tile `number` of the grid, counted in C order."""
    cell = unravel(number, grid_shape(shape, tile))
    return tuple(slice(at * side, min(size, (at + 1) * side)) for at, side, size in zip(cell, tile, shape))


def tiles(shape: Shape, tile: Shape) -> Iterator[Box]:
    return (tile_at(shape, tile, number) for number in range(prod(grid_shape(shape, tile))))


def ragged(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Given `counts[i]` items for each owner i, return every item's owner and its number in that owner."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def batches(sizes: Sequence[int], limit: int) -> list[int]:
    """Return the bounds of consecutive batches that each add up to at most `limit`, or hold one item."""
    bounds = [0]
    total = 0
    for number, size in enumerate(sizes):
        total += size
        if total > limit and number > bounds[-1]:
            bounds.append(number)
            total = size
    return [*bounds, len(sizes)] if sizes else bounds
