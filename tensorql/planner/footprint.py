"""Work out from the catalogs alone the memory that a statement holds beside its running tasks."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.grid import Grid
from tensorql.aggregations.sketches import ErrorSketch, ValueSketch
from tensorql.aggregations.topk import TopK
from tensorql.core.boxes import batches
from tensorql.core.dtypes import Array
from tensorql.core.units import MIB
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import (
    LogicalAggregate,
    LogicalGroup,
    LogicalLimit,
    LogicalMetrics,
    LogicalPlan,
    LogicalProject,
    LogicalWhere,
    SnapshotNode,
)
from tensorql.planner.options import DEFAULT_BINS

STRIDE_BYTES = 64 * MIB
"""`keep_best` holds this many bytes of states at once. It is fixed, so no budget changes a result."""

MAX_WORST_ELEMENTS = 100_000

# These are peak bytes, as tests/benchmarks/memory.py measures them, with the copies of merging and printing.
_PER_CATALOG_ROW = 350
_PER_RESULT_ROW = 200
_PER_FIELD = 40
_PER_BUCKET = 150
_PER_CANDIDATE = 160
_PER_PRINTED_VALUE = 120
_PER_FIGURE_CELL = 700

_BUCKETS = {ValueSketch: 3072, ErrorSketch: 1536}
"""A sketch has at most this many buckets, which is enough for magnitudes that fill 24 binades."""
_WAITING_LISTS = 16
"""Each task gives `worst` its own list of candidates, and they wait for their turn."""
_ELEMENTS_PER_PART = 1 << 24
_MOST_PARTS = 12


def held_memory(plan: LogicalPlan) -> int:
    """Return the bytes of the catalogs, the states and the result rows."""
    nodes = list(plan.root.walk())
    catalogs = [node.snapshot.catalog for node in nodes if isinstance(node, SnapshotNode)]
    held = _PER_CATALOG_ROW * sum({id(catalog): len(catalog) for catalog in catalogs}.values())
    scan = next((node for node in nodes if isinstance(node, LogicalAggregate)), None)
    where = next((node for node in nodes if isinstance(node, LogicalWhere)), None)
    if scan:
        held += _scan_bytes(scan) + _PER_FIGURE_CELL * _figure_cells(plan.verb, scan)
        n_elements = int(scan.comparison.join.catalog.numel[scan.comparison.rows].sum())
        n_lists = min(_WAITING_LISTS, 1 + n_elements // _ELEMENTS_PER_PART)
        tops = (one for one in scan.aggregations if isinstance(one, TopK))
        # The tasks' lists are merged here, which takes as much scratch as a task does.
        held += sum(_PER_CANDIDATE * min(n_lists * top.count, n_elements) + top.scratch for top in tops)
    held += sum(node.own_memory() for node in nodes)
    n_rows = next((count for node in nodes if (count := node.most_rows()) is not None), None)
    has_tensor_rows = scan is None or any(isinstance(node, LogicalMetrics) for node in nodes)
    if n_rows is None and where and has_tensor_rows:
        n_rows = int(_counts(where.comparison).sum())
    if n_rows and isinstance(plan.root, LogicalProject):
        for node in reversed(nodes):
            if isinstance(node, LogicalLimit):
                n_rows = min(n_rows, node.count)
            elif isinstance(node, LogicalGroup) and not node.keys:
                n_rows = 1
        held += _PER_PRINTED_VALUE * n_rows * len(plan.root.columns)
    return held


def state_bytes(scan: LogicalAggregate) -> Array:
    """Return what the states of each tensor of the scan take, until its rows are computed."""
    comparison = scan.comparison
    counts = _counts(comparison)
    numel = comparison.join.catalog.numel[comparison.rows].astype(float)
    aggregations = [*scan.aggregations, *([comparison.options.differences] if scan.baseline else [])]
    across = _cuts_across(comparison)
    parts = np.where(across, np.ceil(numel / _ELEMENTS_PER_PART).clip(1, _MOST_PARTS), 1)
    held = counts * float(_PER_RESULT_ROW)
    for aggregation in aggregations:
        if most := _most_buckets(aggregation):
            # A tile that cuts across the rows holds so few values of each that most have their own bucket.
            buckets = counts * most * np.where(across, 2 * parts, 1)
            held += _PER_BUCKET * np.minimum(numel, buckets)
        else:
            held += _PER_FIELD * (len(aggregation.FIELDS) + 1) * counts * parts
    return held


def strides(scan: LogicalAggregate) -> list[slice]:
    """Cut the scan's tensors into runs whose states take about `STRIDE_BYTES`. A larger tensor goes alone."""
    bounds = batches(state_bytes(scan).astype(np.int64).tolist(), STRIDE_BYTES)
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def _scan_bytes(scan: LogicalAggregate) -> int:
    sizes = state_bytes(scan)
    comparison = scan.comparison
    if scan.early_stop and not scan.early_stop.predicate:
        sizes = sizes[: scan.early_stop.count]
    if not scan.best:
        return int(sizes.sum())
    kept = np.sort(sizes / _counts(comparison))[::-1][: scan.best.count]
    kept_bytes = min(sizes.sum(), kept.sum() + kept[:1].sum() * (scan.best.count - len(kept)))
    # A diff's summary needs one row of sums for each tensor.
    n_comparisons = 2 if scan.baseline else 1
    per_tensor = 0 if comparison.join.one_sided else 2 * _PER_RESULT_ROW * n_comparisons
    return int(max(sizes[stride].sum() for stride in strides(scan)) + kept_bytes + per_tensor * len(sizes))


def _figure_cells(verb: str, scan: LogicalAggregate) -> int:
    """Count the cells of heatmaps, the bars of histograms, and the elements that `worst` lists."""
    comparison = scan.comparison
    cells = 0
    for aggregation in scan.aggregations:
        if isinstance(aggregation, Grid):
            planes = ((1, 1, *shape)[-2:] for shape in comparison.join.catalog.shape[comparison.rows])
            for height, width in planes:
                cells += min(height, aggregation.height) * min(width, aggregation.width)
        elif isinstance(aggregation, TopK):
            cells += 2 * min(aggregation.count, int(comparison.join.catalog.numel[comparison.rows].sum()))
    if verb == "worst" and not cells:  # Under `group by`, a second scan lists every element.
        cells += 2 * min(MAX_WORST_ELEMENTS, int(comparison.join.catalog.numel[comparison.rows].sum()))
    if verb == "hist":
        cells += len(comparison.rows) * (comparison.options.bins or DEFAULT_BINS)
    return cells


def _counts(comparison: Comparison) -> Array:
    """Count the result rows of each tensor."""
    rows = comparison.rows
    return comparison.slices.counts[rows] if comparison.slices else np.ones(len(rows), np.int64)


def _cuts_across(comparison: Comparison) -> Array:
    """Flag the tensors whose result rows are interleaved in memory, so that a task holds a part of each."""
    if not comparison.slices or not comparison.per_axis:
        return np.zeros(len(comparison.rows), bool)
    axes = (comparison.slices.axes.get(row, ()) for row in comparison.rows.tolist())
    return np.array([own != tuple(range(len(own))) for own in axes], bool)


def _most_buckets(aggregation: Aggregation) -> int:
    return next((most for kind, most in _BUCKETS.items() if isinstance(aggregation, kind)), 0)
