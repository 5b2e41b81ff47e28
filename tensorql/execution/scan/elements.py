"""`having` and `order by` run inside the scan of `worst`, so that they see every element and few are kept."""

from __future__ import annotations

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Fields, RowAggregation
from tensorql.aggregations.batch import Batch, Layout, Segments
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.topk import TopK, least, severity
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.execution.scan.element_columns import ElementColumns, TensorFacts
from tensorql.expr.evaluate import condition
from tensorql.language import ast
from tensorql.language.unparse import unparse


@dataclass(frozen=True, eq=False)
class ElementChoice:
    """An `ElementChoice` says which differing elements count, and in what order."""

    wanted: Array
    """`wanted` says for each row of the join whether its tensor's elements may be listed."""
    predicates: tuple[ast.Node, ...] = ()
    """`predicates` holds the conditions that look at elements."""
    orderings: tuple[ast.Ordering, ...] = ()
    tensors: TensorFacts | None = None
    """Only predicates and orderings need them."""

    @property
    def goes_by_error(self) -> bool:
        """Tell whether the largest errors are the first, among finite elements."""
        keys = [(unparse(ordering.expression), ordering.descending) for ordering in self.orderings]
        return not self.predicates and keys in ([], [("abs_err", True)])

    def passing(self, batch: Batch, differing: Array) -> Array:
        if not self.wanted[batch.ids].all():
            differing = differing[self.wanted[batch.ids[batch.segments.containing(differing)]]]
        for predicate in self.predicates:
            differing = differing[condition(predicate, self.columns(batch, differing)).may_hold]
        return differing

    def columns(self, batch: Batch, at: Array) -> ElementColumns:
        assert self.tensors is not None
        return ElementColumns.of_batch(self.tensors, batch, at)


@dataclass(frozen=True, eq=False)
class FirstElements(TopK):
    """This keeps the first `count` of the chosen elements.

    Of those that tie, the larger error comes first.
    """

    choice: ElementChoice

    # `TopK` compares by `count` alone, which would let two choices share a state.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def kernel(self, layout: Layout, wanted: Array | bool = True) -> KernelCall | None:
        if not self.choice.goes_by_error:
            return None
        return super().kernel(layout, wanted & self.choice.wanted[layout.ids])

    def reduce(self, batch: Batch) -> AggregateState:
        return super().reduce(batch) if self.choice.wanted[batch.ids].any() else self.merge([])

    def eligible(self, batch: Batch, differing: Array) -> Array:
        at = self.choice.passing(batch, differing)
        if not self.choice.orderings or len(at) <= self.count:
            return at
        columns = self.choice.columns(batch, at)
        ties = [-severity(batch)[at], columns.ids, batch.position(at)]
        first: Array = at[least([*columns.sort_keys(self.choice.orderings), *ties], self.count)]
        return first

    def sort_keys(self, state: AggregateState) -> list[Array]:
        if not self.choice.orderings:
            return super().sort_keys(state)
        assert self.choice.tensors is not None
        columns = ElementColumns.of_state(self.choice.tensors, state.ids, self.fields(state.data))
        return [*columns.sort_keys(self.choice.orderings), *super().sort_keys(state)]


@dataclass(frozen=True, eq=False)
class ElementCount(RowAggregation):
    """This counts how many of each tensor's elements are chosen."""

    choice: ElementChoice
    FIELDS = ("count",)
    SHAREABLE = False
    SHORTCUT = True

    def chunk(self, batch: Batch) -> Fields:
        chosen = self.choice.passing(batch, np.flatnonzero(severity(batch)))
        return {"count": np.diff(np.searchsorted(chosen, batch.segments.starts), append=len(chosen))}

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        return {"count": groups.sum(fields["count"])}
