"""The frames that expressions are evaluated over: catalog rows, measured rows and plain tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.aggregations.results import AggregateResults
from tensorql.core.answer import Table
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.expr.evaluate import FUNCTIONS, Columns
from tensorql.expr.join import Join
from tensorql.expr.metric_columns import MetricColumns
from tensorql.expr.vector import UNKNOWN, Kind, Vector
from tensorql.language import ast as n

AGGREGATES = ("count", "min", "max", "avg", "sum")


def split_side(name: str) -> tuple[SideName | None, str]:
    if name[:4] in ("ref_", "act_") and name not in DIFF_METRICS:
        return "ref" if name.startswith("ref") else "act", name[4:]
    return None, name


def name_of(node: n.Name | n.Call) -> str:
    return node.name.lower() if isinstance(node, n.Name) else node.function


def unknown_column(node: n.Name | n.Call, known: Iterable[str]) -> TensorQLError:
    name = name_of(node)
    if isinstance(node, n.Call) and name in AGGREGATES:
        return TensorQLError(
            f"{name}() needs 'group by'", node.span, ["'group by ()' gives one row for everything"]
        )
    what = "function" if isinstance(node, n.Call) else "column"
    return TensorQLError(f"unknown {what} '{name}'", node.span, did_you_mean(name, [*known, *FUNCTIONS]))


@dataclass(eq=False)
class CatalogColumns(Columns):
    """Some rows of a join. One may repeat, under `per axis`."""

    join: Join
    rows: Array
    metric_hint: str = "filter on metrics with 'having'"

    def __post_init__(self) -> None:
        self.n_rows = len(self.rows)

    def names(self) -> list[str]:
        prefixes = [""] if self.join.one_sided else ["", "ref_", "act_"]
        return [prefix + name for prefix in prefixes for name in CATALOG_COLUMNS]

    def column(self, node: n.Name | n.Call) -> Vector:
        side, name = split_side(name_of(node))
        if isinstance(node, n.Name) and name_of(node) in self.names():
            return (
                self._of_side(side, name)
                if side
                else CATALOG_COLUMNS[name].read(self.join.catalog.take(self.rows))
            )
        aggregate = isinstance(node, n.Call) and name in AGGREGATES
        if (name in DIFF_METRICS or name in STATS_METRICS or name == "status") and not aggregate:
            raise TensorQLError(
                f"'{name_of(node)}' is a metric, not a catalog column", node.span, [self.metric_hint]
            )
        raise unknown_column(node, self.names())

    def _of_side(self, side: SideName, name: str) -> Vector:
        snapshot, side_rows = self.join.side(side)
        own = side_rows[self.rows]
        catalog = (
            snapshot.catalog.with_columns(seq=snapshot.catalog.seq) if name == "seq" else snapshot.catalog
        )
        if not len(catalog):
            catalog = self.join.catalog  # Every row is absent, so any values will do.
        column = CATALOG_COLUMNS[name].read(catalog.take(own.clip(min=0)))
        return replace(
            column, state=np.where(own == NULL, UNKNOWN, column.state), blank=column.blank | (own == NULL)
        )


@dataclass(eq=False)
class TensorColumns(Columns):
    """Catalog rows with their metrics."""

    catalog: CatalogColumns
    metrics: MetricColumns
    index: Vector | None = None
    """Under `per axis`."""

    def __post_init__(self) -> None:
        self.n_rows = self.catalog.n_rows

    @property
    def measured(self) -> AggregateResults:
        return self.metrics.measured

    def names(self) -> list[str]:
        return [*self.catalog.names(), *self.metrics.names(), *(["index"] if self.index else [])]

    def column(self, node: n.Name | n.Call) -> Vector:
        name = name_of(node)
        if self.index and name == "index":
            return self.index
        if name in self.metrics.names() and not (isinstance(node, n.Call) and name in AGGREGATES):
            return self.metrics.column(name, node.arguments if isinstance(node, n.Call) else None)
        if isinstance(node, n.Name) and name in self.catalog.names():
            return self.catalog.column(node)
        if isinstance(node, n.Name) and f"ref_{name}" in self.names():
            raise TensorQLError(
                f"in a diff, '{name}' needs a side", node.span, [f"write ref_{name} or act_{name}"]
            )
        if name in DIFF_METRICS or name == "status":
            raise TensorQLError(f"'{name}' compares two snapshots", node.span, ["use it in a diff"])
        raise unknown_column(node, self.names())


@dataclass(eq=False)
class TableColumns(Columns):
    """A finished table, such as that of `worst` or `why`."""

    table: Table
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    """Of the columns that are not numbers. Rows cannot tell, since there may be none."""
    statuses: Array | None = None
    """For a gate: each row's status code."""
    n_seen: float = 0
    """For a gate: how many elements the table tells of."""

    def __post_init__(self) -> None:
        self.n_rows = len(next(iter(self.table.values())))

    def column(self, node: n.Name | n.Call) -> Vector:
        name = name_of(node)
        if isinstance(node, n.Call) or name not in self.table:
            raise unknown_column(node, self.table)
        column = Vector.of_list(self.table[name], self.kinds.get(name, "number"))
        return replace(column, flavour="status") if name == "status" else column
