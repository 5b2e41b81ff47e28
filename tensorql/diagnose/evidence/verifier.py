"""`why` measures through the scan engine, so that memory and workers behave as in `diff`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from math import isclose, sqrt
from typing import TypeVar

import numpy as np

from tensorql.aggregations import diff_metrics, stats_metrics
from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.rowwise import RowErrors
from tensorql.aggregations.summary import Summary
from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import CLOSE, DIFFERS
from tensorql.core.task import Task
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import read_boxes
from tensorql.diagnose.score import ALIKE
from tensorql.execution.scan.scanner import Scanner
from tensorql.language.ast import Clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.slices import Mask
from tensorql.relational.join import Join

T = TypeVar("T")
Pair = tuple[int | Tensor, Tensor]
"""A first item that is a row stands for its reference, with its mask."""


@dataclass(frozen=True)
class Outcome:
    """An `Outcome` is a comparison of two whole tensors. Its numbers cover the finite positions."""

    status: int
    rel_l2: float
    rmse: float
    n_compared: int
    n_mismatch: int
    worst_at: int
    ref_l2: float
    act_l2: float
    ref_absmax: float
    act_absmax: float
    max_abs: float
    worst_row: float = 0.0
    """`worst_row` is the largest `rel_l2` of a row, if that was asked for."""

    @property
    def matches(self) -> bool:
        return self.status >= CLOSE

    @property
    def residual(self) -> float | None:
        return self.rel_l2 if self.status >= DIFFERS else None

    @property
    def slope(self) -> float:
        """Return the factor that takes the reference nearest to the actual."""
        return (1 + (self.act_l2 / self.ref_l2) ** 2 - self.rel_l2**2) / 2 if self.ref_l2 else 1.0

    @property
    def has_constant_reference(self) -> bool:
        return self._is_constant(self.ref_l2, self.ref_absmax)

    @property
    def has_constant_actual(self) -> bool:
        return self._is_constant(self.act_l2, self.act_absmax)

    def _is_constant(self, l2: float, absmax: float) -> bool:
        return isclose(l2, absmax * sqrt(self.n_compared), rel_tol=ALIKE)


def outcomes_of(measured: AggregateResults, with_rows: bool = False) -> list[Outcome]:
    norms = (np.ldexp(np.sqrt(measured[f"sum_{side}{side}"]), measured.power(side)) for side in "ra")
    counts = (measured[name].astype(np.int64) for name in ("n_compared", "n_mismatch", "worst_at"))
    columns = [measured.status, measured.rel_l2, diff_metrics.rmse(measured), *counts, *norms]
    columns += measured["max_r"], measured["max_a"], measured["max_d"]
    if with_rows:
        columns.append(diff_metrics.max_row_rel_l2(measured))
    return [Outcome(*fields) for fields in zip(*(column.tolist() for column in columns))]


@dataclass(frozen=True)
class Verifier:
    comparison: Comparison
    measure: Callable[[Comparison, Sequence[Aggregation]], AggregateResults]
    scanner: Scanner

    @property
    def join(self) -> Join:
        return self.comparison.join

    def mask(self, row: int) -> Mask | None:
        return self.comparison.slices.masks.get(row) if self.comparison.slices else None

    def run(self, tasks: Iterable[Task[tuple[T, int]]], activity: str, n_bytes: int) -> Iterator[T]:
        """Each task returns its result and the bytes that it read."""
        with closing(self.scanner.executor.run(tasks, activity, n_bytes)) as results:
            for result, bytes_read in results:
                self.scanner.bytes_read += bytes_read
                yield result

    def tensor(self, side: SideName, row: int) -> Tensor:
        snapshot, rows = self.join.side(side)
        return snapshot.tensor(int(rows[row]))

    def shape(self, side: SideName, row: int) -> Shape:
        snapshot, rows = self.join.side(side)
        return tuple(snapshot.catalog.shape[rows[row]])

    def name(self, side: SideName, row: int) -> str:
        snapshot, rows = self.join.side(side)
        return str(snapshot.catalog.name[rows[row]])

    def place(self, row: int) -> Hashable:
        """Return a row's coordinates."""
        return tuple(column.item(row) for column in self.join.coordinates.values())

    def usable(self, side: SideName) -> Array:
        """Flag the rows in which that side has a tensor that holds numbers."""
        catalog = self.join.side(side)[0].catalog
        numbers = catalog.readable & catalog.by_dtype(lambda dtype: dtype.numeric) & (catalog.numel > 0)
        return self.join.of_side(side, numbers, False)

    def real(self, side: SideName) -> Array:
        """Flag the rows in which that side holds real numbers."""
        catalog = self.join.side(side)[0].catalog
        is_real = self.join.of_side(side, catalog.by_dtype(lambda dtype: dtype.kind != "complex"), False)
        return np.asarray(is_real & self.usable(side))

    def read(self, tensor: Tensor, boxes: Sequence[Box]) -> Array:
        """Return a row of float64 for each of a few small boxes."""
        values = read_boxes(tensor, boxes)
        self.scanner.bytes_read += values.size * tensor.dtype.itemsize
        return values

    def statistics(self, side: SideName, rows: Sequence[int]) -> Array:
        """Return each row's mean, standard deviation, minimum and maximum, which no reordering changes."""
        if not rows:
            return np.zeros((0, 4))
        ascending, place = np.unique(rows, return_inverse=True)
        measured = self.measure(replace(self.comparison, rows=ascending, slices=None), [Summary(side)])
        wanted = stats_metrics.average("sum"), stats_metrics.std, *map(stats_metrics.field, ("min", "max"))
        found: Array = np.nan_to_num(np.column_stack([find(measured, side) for find in wanted]))[place]
        return found

    def of_join(self, join: Join) -> Verifier:
        return replace(self, comparison=Comparison.bind(join, Clauses(), self.comparison.options, []))

    def of_pairs(self, pairs: Sequence[Pair]) -> Verifier:
        """Return a verifier that has a row for each pair."""
        ref = self.join.ref
        names = [str(number) for number in range(len(pairs))]
        made = [first for first, _ in pairs if isinstance(first, Tensor)]
        places = iter(range(len(ref.catalog), len(ref.catalog) + len(made)))
        ref_rows = [
            next(places) if isinstance(first, Tensor) else self.join.ref_rows[first] for first, _ in pairs
        ]
        if made:
            ref = Snapshot.concat([ref, Snapshot.of(names[: len(made)], made)])
        rows = np.arange(len(pairs))
        act = Snapshot.of(names, [second for _, second in pairs])
        return self.of_join(Join(ref, act, np.array(ref_rows, np.int64), rows, {}, rows, "repaired"))

    def outcomes(self, rows: Array, with_rows: bool = False) -> list[Outcome]:
        if not len(rows):
            return []
        differences = self.comparison.options.differences
        aggregations = [differences, differences.details, *([RowErrors()] if with_rows else [])]
        return outcomes_of(self.measure(self.comparison.only(rows), aggregations), with_rows)

    def compare(self, pairs: Sequence[Pair], with_rows: bool = False) -> list[Outcome]:
        return self.of_pairs(pairs).outcomes(np.arange(len(pairs)), with_rows) if pairs else []
