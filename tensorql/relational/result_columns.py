"""When a result is queried again, its values keep their states, and its rows their statuses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, replace

import numpy as np

from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import UNKNOWN, Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.expr.evaluate import Columns, evaluate
from tensorql.expr.headings import heading_of
from tensorql.expr.vector import Vector
from tensorql.language import ast
from tensorql.relational.columns import CatalogColumns, TensorColumns, name_of, unknown_column

_FROM_THE_NAME = ("layer", "pattern", "prefix")


@dataclass(eq=False)
class ResultColumns(Columns):
    source: Columns
    rows: Array
    expressions: Mapping[str, ast.Node] = field(default_factory=dict)
    """`expressions` holds what stands under each heading. The headings are in lower case."""
    selected: bool = False
    """`selected` says whether `select` chose the columns.

    If not, the source's other columns are there too.
    """

    def __post_init__(self) -> None:
        self.n_rows = len(self.rows)
        self._computed: dict[str, Vector] = {}

    def names(self) -> list[str]:
        own = dict.fromkeys([*self.expressions, *([] if self.selected else self.source.names())])
        return list(own | dict.fromkeys(_FROM_THE_NAME if "name" in own else ()))

    def known(self, node: ast.Node) -> Vector | None:
        heading = "" if isinstance(node, ast.Literal) else heading_of(node).lower()
        if heading not in self.expressions:
            ready = None if self.selected else self.source.known(node)
            return ready and ready.take(self.rows)
        if heading not in self._computed:
            self._computed[heading] = evaluate(self.expressions[heading], self.source).take(self.rows)
        return self._computed[heading]

    def column(self, node: ast.Name | ast.Call) -> Vector:
        if ready := self.known(node):
            return ready
        name = name_of(node)
        is_in_source = not self.selected and name in self.source.names()
        if name in _FROM_THE_NAME and "name" in self.names() and not is_in_source:
            return self._of_the_name(name)
        if not self.selected:
            return self.source.column(node).take(self.rows)
        if isinstance(node, ast.Name) and name in self.source.names():
            hints = [f"it has {', '.join(self.expressions)}", f"add {name} to its 'select'"]
            raise TensorQLError(f"the result has no column '{name}'", node.span, hints)
        raise unknown_column(node, self.names())

    def as_judged(self) -> ResultColumns:
        return replace(self, source=self.source.as_judged())

    def labels(self, rows: Array) -> list[str]:
        return self.source.labels(self.rows[rows])

    def statuses(self) -> Array:
        return self.source.statuses()[self.rows]

    def n_seen(self) -> float:
        if self.n_rows == self.source.n_rows:
            return self.source.n_seen()
        base, rows = self._base()
        if isinstance(base, TensorColumns):
            return float(base.elements_seen()[rows].sum())
        return self.n_rows if isinstance(base, CatalogColumns) else min(self.n_rows, base.n_seen())

    def _base(self) -> tuple[Columns, Array]:
        """Return the rows that the first statement made, and which of them these are."""
        if not isinstance(self.source, ResultColumns):
            return self.source, self.rows
        base, rows = self.source._base()
        return base, rows[self.rows]

    def _of_the_name(self, key: str) -> Vector:
        shown = self.expressions.get("name")
        if isinstance(shown, ast.Name) and name_of(shown) == "name" and key in self.source.names():
            # The source has all the names, on which `layer` and `pattern` depend.
            return self.source.column(ast.Name(key)).take(self.rows)
        names = [str(name) for name in evaluate(ast.Name("name"), self).values]
        return CATALOG_COLUMNS[key].read(Catalog.build(names, [UNKNOWN] * len(names), [()] * len(names)))


def tensor_rows(columns: Columns) -> tuple[TensorColumns, Array] | None:
    """Return the measured tensors that these rows are, and which of them, unless `select` or a group hides
    them.
    """
    if isinstance(columns, TensorColumns):
        return columns, np.arange(columns.n_rows)
    if isinstance(columns, ResultColumns) and not columns.selected and (found := tensor_rows(columns.source)):
        return found[0], found[1][columns.rows]
    return None
