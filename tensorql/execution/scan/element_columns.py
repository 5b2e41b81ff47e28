"""These are the columns of `worst` for elements that are still inside a scan.

Each is computed only if it is named.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorql.aggregations.aggregation import Fields
from tensorql.aggregations.batch import Batch
from tensorql.core.boxes import unravel
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.expr.evaluate import Columns, evaluate
from tensorql.expr.headings import columns_in
from tensorql.expr.predicates import sort_keys
from tensorql.expr.vector import KNOWN, UNKNOWN, Vector
from tensorql.language import ast, values
from tensorql.relational.columns import TableColumns, name_of


@dataclass(frozen=True, eq=False)
class TensorFacts:
    """`TensorFacts` has an entry for each row of the join."""

    identifiers: TableColumns
    shapes: Array
    is_complex: tuple[Array, Array]
    """`is_complex` has flags for the reference, and flags for the actual."""


@dataclass(eq=False)
class ElementColumns(Columns):
    tensors: TensorFacts
    ids: Array
    """`ids` gives each element's row of the join."""
    field: Callable[[str], Array]
    """`field` gives `position`, `ref_value`, `act_value` or `abs_err`."""

    def __post_init__(self) -> None:
        self.n_rows = len(self.ids)
        self._of_one_tensor = self.n_rows > 0 and self.ids.min() == self.ids.max()

    @staticmethod
    def of_batch(tensors: TensorFacts, batch: Batch, at: Array) -> ElementColumns:
        def field(name: str) -> Array:
            if name == "position":
                return batch.position(at)
            if name == "abs_err":
                return _error(batch.ref.wide[at], batch.act.wide[at], batch.abs_d[at])
            return (batch.ref if name == "ref_value" else batch.act).wide[at]

        return ElementColumns(tensors, batch.ids[batch.segments.containing(at)], field)

    @staticmethod
    def of_state(tensors: TensorFacts, ids: Array, fields: Fields) -> ElementColumns:
        sides = {}
        for side, is_complex in zip(("ref", "act"), tensors.is_complex):
            real = fields[f"{side}_value"]
            sides[f"{side}_value"] = np.where(is_complex[ids], np.hypot(real, fields[f"{side}_rest"]), real)
        error = _error(sides["ref_value"], sides["act_value"], fields["abs_err"])
        found = {"position": fields["position"].astype(np.int64), "abs_err": error, **sides}
        return ElementColumns(tensors, ids, found.__getitem__)

    def names(self) -> list[str]:
        return [*self.tensors.identifiers.names(), "index", "ref_value", "act_value", "abs_err"]

    def labels(self, rows: Array) -> list[str]:
        return self.tensors.identifiers.labels(self.ids[rows])

    def known(self, node: ast.Node) -> Vector | None:
        """One axis of `index` needs no list for each element."""
        if self._of_one_tensor and isinstance(node, ast.Index) and _is_index(node.target):
            axis = values.integer(node.subscripts[0], "an axis")
            shape = self.tensors.shapes[self.ids[0]]
            if -len(shape) <= axis < len(shape):
                return Vector.of("number", np.unravel_index(self.field("position"), shape)[axis])
        return None

    def column(self, node: ast.Name | ast.Call) -> Vector:
        name = name_of(node)
        if name == "index":
            places = zip(self.field("position").tolist(), self.tensors.shapes[self.ids])
            return Vector.of("list", objects([tuple(unravel(at, shape)) for at, shape in places]))
        if name in ("ref_value", "act_value", "abs_err"):
            return _numbers(self.field(name))
        return self.tensors.identifiers.column(node).take(self.ids)

    def sort_keys(self, orderings: Sequence[ast.Ordering]) -> list[Array]:
        """The most significant comes first. Within one tensor, names and indices need no text or lists."""
        keys: list[Array] = []
        for ordering in orderings:
            expression = ordering.expression
            if self._of_one_tensor and columns_in(expression) <= set(self.tensors.identifiers.names()):
                continue
            if self._of_one_tensor and _is_index(expression):
                column = Vector.of("number", self.field("position"))
            else:
                column = evaluate(expression, self)
            keys += reversed(sort_keys(column, ordering.descending))
        return keys


def _is_index(node: ast.Node) -> bool:
    return isinstance(node, ast.Name) and name_of(node) == "index"


def _error(ref: Array, act: Array, measured: Array) -> Array:
    """The scan measures no error where a side is NaN or infinite."""
    return np.where(np.isfinite(ref) & np.isfinite(act), measured, np.abs(act - ref))


def _numbers(items: Array) -> Vector:
    real = np.abs(items) if np.iscomplexobj(items) else items
    return Vector("number", real, np.where(np.isnan(real), UNKNOWN, KNOWN), np.zeros(len(real), bool))
