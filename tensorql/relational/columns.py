"""Expressions are evaluated over catalog rows, rows with metrics, and plain tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.aggregations.results import AggregateResults, is_broken
from tensorql.aggregations.stats_metrics import n_seen
from tensorql.answer.answer import Table
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, did_you_mean, some_of
from tensorql.core.records import dataclass
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.expr.evaluate import Columns
from tensorql.expr.synonyms import synonym_hints
from tensorql.expr.vector import KNOWN, UNKNOWN, Kind, Vector
from tensorql.language import ast
from tensorql.language.functions import FUNCTIONS
from tensorql.relational.join import Join
from tensorql.relational.metric_columns import MetricColumns, Unseen

AGGREGATES = ("count", "min", "max", "avg", "sum", "median")


def split_side(name: str) -> tuple[SideName | None, str]:
    if name[:4] in ("ref_", "act_") and name not in DIFF_METRICS:
        return "ref" if name.startswith("ref") else "act", name[4:]
    return None, name


def name_of(node: ast.Name | ast.Call) -> str:
    return node.name.lower() if isinstance(node, ast.Name) else node.function


def unknown_column(node: ast.Name | ast.Call, known: Iterable[str]) -> TensorQLError:
    name = name_of(node)
    known = list(known)
    if isinstance(node, ast.Call) and name in AGGREGATES:
        return TensorQLError(
            f"{name}() needs 'group by'", node.span, ["'group by ()' gives one row for everything"]
        )
    what = "function" if isinstance(node, ast.Call) else "column"
    lists = "'help expressions' lists them" if what == "function" else f"there are {some_of(known, 12)}"
    if len(known) > 12 and what == "column":
        lists = "'help columns', 'help metrics' and 'help statistics' list them"
    hints = synonym_hints(node, known) or did_you_mean(name, [*known, *FUNCTIONS]) or [lists]
    return TensorQLError(f"unknown {what} '{name}'", node.span, hints)


@dataclass(eq=False)
class CatalogColumns(Columns):
    """These are some rows of a join. One may repeat, under `per axis`."""

    join: Join
    rows: Array
    metric_hint: str = "filter on metrics with 'having'"

    def __post_init__(self) -> None:
        self.n_rows = len(self.rows)

    def names(self) -> list[str]:
        prefixes = [""] if self.join.one_sided else ["", "ref_", "act_"]
        return [prefix + name for prefix in prefixes for name in CATALOG_COLUMNS]

    def column(self, node: ast.Name | ast.Call) -> Vector:
        side, name = split_side(name_of(node))
        if isinstance(node, ast.Name) and name_of(node) in self.names():
            if side:
                return self._of_side(side, name)
            return CATALOG_COLUMNS[name].at(self.join.catalog, self.rows)
        aggregate = isinstance(node, ast.Call) and name in AGGREGATES
        if (name in DIFF_METRICS or name in STATS_METRICS or name == "status") and not aggregate:
            raise TensorQLError(
                f"'{name_of(node)}' is a metric, not a catalog column", node.span, [self.metric_hint]
            )
        raise unknown_column(node, self.names())

    def labels(self, rows: Array) -> list[str]:
        return [self.join.catalog.label(row) for row in self.rows[rows].tolist()]

    def _of_side(self, side: SideName, name: str) -> Vector:
        snapshot, side_rows = self.join.side(side)
        own = side_rows[self.rows]
        catalog = snapshot.catalog
        if name == "seq":
            catalog = catalog.with_columns(seq=catalog.seq)
        if not len(catalog):
            catalog = self.join.catalog  # Every row is absent, so any values will do.
        column = CATALOG_COLUMNS[name].at(catalog, own.clip(min=0))
        absent = own == NULL
        return replace(column, state=np.where(absent, UNKNOWN, column.state), blank=column.blank | absent)


@dataclass(eq=False)
class TensorColumns(Columns):
    """These are catalog rows with their metrics."""

    catalog: CatalogColumns
    metrics: MetricColumns
    index: Vector | None = None
    """`index` is there under `per axis`."""

    def __post_init__(self) -> None:
        self.n_rows = self.catalog.n_rows

    @property
    def measured(self) -> AggregateResults:
        return self.metrics.measured

    def names(self) -> list[str]:
        return [*self.catalog.names(), *self.metrics.names(), *(["index"] if self.index else [])]

    def labels(self, rows: Array) -> list[str]:
        labels = self.catalog.labels(rows)
        if self.index is None:
            return labels
        indices = self.index.take(rows).to_list()
        return [label if at is None else f"{label} at index {at}" for label, at in zip(labels, indices)]

    def statuses(self) -> Array:
        return self.measured.facts.status if self.metrics.one_sided else self.measured.status

    def n_seen(self) -> float:
        return float(self.elements_seen().sum())

    def elements_seen(self) -> Array:
        return n_seen(self.measured, "ref") if self.metrics.one_sided else self.measured["n_compared"]

    def column(self, node: ast.Name | ast.Call) -> Vector:
        name = name_of(node)
        if self.index and name == "index":
            return self.index
        if name in self.metrics.names() and not (isinstance(node, ast.Call) and name in AGGREGATES):
            return self.metrics.column(name, node.arguments if isinstance(node, ast.Call) else None)
        if isinstance(node, ast.Name) and name in self.catalog.names():
            return self.catalog.column(node)
        if isinstance(node, ast.Name) and f"ref_{name}" in self.names():
            raise TensorQLError(
                f"in a diff, '{name}' needs a side", node.span, [f"write ref_{name} or act_{name}"]
            )
        if name in DIFF_METRICS or name == "status":
            hints = [*synonym_hints(node, self.names()), "use it in a diff"]
            raise TensorQLError(f"'{name}' compares two snapshots", node.span, hints)
        raise unknown_column(node, self.names())


@dataclass(eq=False)
class TableColumns(Columns):
    """These columns are already computed, such as those of `worst`, or those that `select` chose."""

    vectors: Mapping[str, Vector]
    row_statuses: Array | None = None
    n_elements: float = 0
    """`n_elements` says how many elements the table tells of."""
    is_value: Array | None = None
    """`is_value` flags the rows of plain values, which fail a gate if they differ."""
    unseen: Sequence[Unseen] = ()
    undecided: Mapping[str, Array] = field(default_factory=dict)
    """For some columns, `undecided` flags the rows that a gate takes as unknown."""

    def __post_init__(self) -> None:
        self.n_rows = len(next(iter(self.vectors.values())).values)

    @staticmethod
    def of(
        table: Table, kinds: Mapping[str, Kind], statuses: Array | None = None, n_elements: float = 0
    ) -> TableColumns:
        """`kinds` lists the columns, since a table may have no row to tell them by."""
        vectors = {name: Vector.of_list(table.get(name, []), kind) for name, kind in kinds.items()}
        if "status" in vectors:
            vectors["status"] = replace(vectors["status"], flavour="status")
        return TableColumns(vectors, statuses, n_elements)

    def with_unknown(self, name: str, worst: float | None = None) -> TableColumns:
        """Where this column is blank it is unknown, not null. In a broken row it compares as `worst`."""
        column = self.vectors[name]
        column = replace(column, state=np.where(column.blank, UNKNOWN, column.state))
        if worst is not None:
            broken = column.blank & is_broken(self.statuses())
            state = np.where(broken, KNOWN, column.state)
            values = np.where(broken, worst, column.values)
            column = replace(column, state=state, values=values)
        return replace(self, vectors={**self.vectors, name: column})

    def as_judged(self) -> TableColumns:
        vectors = dict(self.vectors)
        for name, flags in self.undecided.items():
            column = vectors[name]
            vectors[name] = replace(
                column, state=np.where(flags, UNKNOWN, column.state), blank=column.blank | flags
            )
        return replace(self, vectors=vectors)

    def names(self) -> list[str]:
        return list(self.vectors)

    def column(self, node: ast.Name | ast.Call) -> Vector:
        if isinstance(node, ast.Call) or name_of(node) not in self.vectors:
            raise unknown_column(node, self.vectors)
        return self.vectors[name_of(node)]

    def labels(self, rows: Array) -> list[str]:
        return self.vectors["name"].take(rows).to_list()

    def statuses(self) -> Array:
        return super().statuses() if self.row_statuses is None else self.row_statuses

    def n_seen(self) -> float:
        return self.n_rows if self.row_statuses is None else self.n_elements
