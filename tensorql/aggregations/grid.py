"""`Grid` gathers the cells behind `heatmap`."""

from __future__ import annotations

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, KnownBlocks, by_cell
from tensorql.aggregations.batch import Batch, Layout, Segments
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.core.records import dataclass


def cell_edges(size: int, most_cells: int) -> list[int]:
    n_cells = min(size, most_cells)
    return [-(-cell * size // n_cells) for cell in range(n_cells + 1)]


@dataclass(frozen=True)
class Grid(Aggregation):
    """A `Grid` keeps the largest error in each cell over the last two axes.

    Cells with no error are left out.
    """

    height: int
    width: int
    FIELDS = ("cell", "max_d", "n_nonfinite")
    SHORTCUT = True
    NEEDS_RUNS = True

    def kernel(self, layout: Layout) -> KernelCall:
        """Each run of segments with one id has a picture of its own in `cells`."""
        height, width = np.minimum(layout.planes, (self.height, self.width)).T
        pictures = Segments.of_equal(layout.ids)
        sizes = (height * width)[pictures.starts]
        first_cell = np.repeat(np.cumsum(sizes) - sizes, pictures.lengths)
        arrays = {"height": height, "width": width, "first_cell": first_cell, "cells": np.zeros(sizes.sum())}
        return KernelCall("grid", layout, layout.places() | arrays)

    def from_kernel(self, call: KernelCall) -> AggregateState:
        cells = call.arrays["cells"]
        first_cell = call.arrays["first_cell"]
        at = np.flatnonzero(cells)
        segment = np.searchsorted(first_cell, at, "right") - 1
        row, column = np.divmod(at - first_cell[segment], call.arrays["width"][segment])
        fields = {"cell": row * self.width + column, "max_d": cells[at]}
        return self.state_of(call.layout.ids[segment], fields)

    def reduce(self, batch: Batch) -> AggregateState:
        position = batch.position(np.arange(batch.segments.size))
        n_rows, n_columns = (batch.segments.spread(sizes) for sizes in batch.planes.T)
        row, column = np.divmod(position, n_columns)
        cell = row % n_rows * np.minimum(n_rows, self.height) // n_rows * self.width
        cell += column * np.minimum(n_columns, self.width) // n_columns
        span = int(cell.max()) + 1
        keys = batch.segments.spread(np.arange(len(batch.ids)) * span) + cell
        used = np.arange(min(len(batch.ids) * span, len(keys)))
        if len(batch.ids) * span > len(keys):  # Most cells are not in this batch.
            used, keys = np.unique(keys, return_inverse=True)
        max_d = np.zeros(len(used))
        np.maximum.at(max_d, keys, batch.abs_d)
        fields = {"cell": used % span, "max_d": max_d}
        if batch.unmatched is not None:
            fields["n_nonfinite"] = np.bincount(keys, batch.unmatched, len(used))
        found = self.state_of(batch.ids[used // span], fields)
        return self.merge([found.take(np.flatnonzero(found.data[:, 1:].any(1)))])

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.merge([])

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        ordered, groups = by_cell(state)
        cell, max_d, n_nonfinite = ordered.data.T
        fields = {
            "cell": cell[groups.starts],
            "max_d": groups.max(max_d),
            "n_nonfinite": groups.sum(n_nonfinite),
        }
        return self.state_of(ordered.ids[groups.starts], fields)
