"""`having` inside the scan of `worst`, so that `limit` counts only the elements that pass it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.batch import Batch, Layout
from tensorql.aggregations.compiled import KernelCall
from tensorql.aggregations.topk import TopK
from tensorql.core.boxes import Shape
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.expr.columns import TableColumns, name_of
from tensorql.expr.evaluate import Columns, condition
from tensorql.expr.vector import UNKNOWN, Vector
from tensorql.language import ast as n
from tensorql.language import values


@dataclass(frozen=True, eq=False)
class FilteredTopK(TopK):
    wanted: Array
    """For each row of the join, whether its tensor's elements may be listed."""
    predicates: tuple[n.Node, ...] = ()
    """The conditions that look at elements. Only they need the two fields below."""
    tensors: TableColumns | None = None
    """The name and coordinates of each row of the join."""
    shapes: Array | None = None

    def kernel(self, layout: Layout, wanted: Array | bool = True) -> KernelCall | None:
        return None if self.predicates else super().kernel(layout, wanted & self.wanted[layout.ids])

    def reduce(self, batch: Batch) -> AggregateState:
        return super().reduce(batch) if self.wanted[batch.ids].any() else self.merge([])

    def eligible(self, batch: Batch, differing: Array) -> Array:
        if not self.predicates and self.wanted[batch.ids].all():
            return differing
        ids = batch.ids[batch.segments.containing(differing)]
        kept = self.wanted[ids]
        for row in np.unique(ids[kept]).tolist() if self.predicates else []:
            assert self.tensors is not None and self.shapes is not None
            own = ids == row
            elements = _ElementColumns(batch, differing[own], self.tensors, row, self.shapes[row])
            kept[own] = np.all([condition(test, elements).may_hold for test in self.predicates], axis=0)
        listed: Array = differing[kept]
        return listed


@dataclass(eq=False)
class _ElementColumns(Columns):
    """The columns of `worst` for some elements of one tensor, each computed only if it is named."""

    batch: Batch
    at: Array
    tensors: TableColumns
    row: int
    shape: Shape

    def __post_init__(self) -> None:
        self.n_rows = len(self.at)

    def names(self) -> list[str]:
        return [*self.tensors.names(), "index", "ref_value", "act_value", "abs_err"]

    def labels(self, rows: Array) -> list[str]:
        return self.tensors.labels(np.full(len(rows), self.row))

    def known(self, node: n.Node) -> Vector | None:
        """One axis of `index` needs no list for each element."""
        if isinstance(node, n.Index) and isinstance(node.target, n.Name) and name_of(node.target) == "index":
            axis = values.integer(node.subscripts[0], "an axis")
            if -len(self.shape) <= axis < len(self.shape):
                return Vector.of("number", self._indices()[axis])
        return None

    def column(self, node: n.Name | n.Call) -> Vector:
        match name_of(node):
            case "index":
                indices = zip(*(axis.tolist() for axis in self._indices())) if self.shape else [()]
                return Vector.of("list", objects(list(indices)))
            case "ref_value":
                return _numbers(self.batch.ref.wide[self.at])
            case "act_value":
                return _numbers(self.batch.act.wide[self.at])
            case "abs_err":
                raw = np.abs(self.batch.act.wide[self.at] - self.batch.ref.wide[self.at])
                return _numbers(np.where(np.isfinite(raw), self.batch.abs_d[self.at], raw))
        return self.tensors.column(node).take(np.full(self.n_rows, self.row))

    def _indices(self) -> tuple[Array, ...]:
        return np.unravel_index(self.batch.position(self.at), self.shape)


def _numbers(items: Array) -> Vector:
    real = np.abs(items) if np.iscomplexobj(items) else items
    return Vector("number", real, np.where(np.isnan(real), UNKNOWN, 0), np.zeros(len(real), bool))
