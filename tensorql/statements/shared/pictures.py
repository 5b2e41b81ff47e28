"""In `hist` and `heatmap`, clauses apply to the rows, and a picture shows if a row of it does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.answer.answer import Answer, Heatmap, Histogram
from tensorql.core.dtypes import Array
from tensorql.expr.headings import columns_in, conjuncts
from tensorql.language import ast
from tensorql.planner.clauses import limit_of, resolve_aliases
from tensorql.relational.columns import TableColumns
from tensorql.relational.relation import Relation


def needed_pictures(labels: Sequence[str], written: ast.Clauses) -> tuple[Array, bool]:
    """Return which pictures can have a row within `limit`, and whether it cuts off others."""
    clauses = resolve_aliases(written)
    limit = limit_of(clauses)
    if limit is None:
        return np.arange(len(labels)), False
    pictures = Relation.of(TableColumns.of({"name": list(labels)}, {"name": "text"}))
    of_names = [test for test in conjuncts(clauses.having) if columns_in(test) <= {"name"}]
    for predicate in of_names:
        pictures = pictures.filter(predicate)
    if clauses.order_by or len(of_names) < len(conjuncts(clauses.having)):
        return pictures.rows, False
    return pictures.limit(limit).rows, len(pictures.rows) > limit  # Each picture has a row at least.


def show_pictures(
    answer: Answer,
    figures: Sequence[Histogram | Heatmap],
    rows: Relation,
    written: ast.Clauses,
) -> None:
    """Give the answer the figures that keep a row, in the order of their first, and note a cut."""
    clauses = resolve_aliases(written)
    if clauses.having:
        rows = rows.filter(clauses.having)
    if clauses.order_by:
        rows = rows.sort(clauses.order_by)
    kept = rows.rows[: limit_of(clauses)]
    figure_of_row = np.repeat(np.arange(len(figures)), [_n_rows(figure) for figure in figures])
    answer.figures = [figures[number] for number in dict.fromkeys(figure_of_row[kept].tolist())]
    if len(kept) < len(rows.rows):
        answer.summary.complete = False


def _n_rows(figure: Histogram | Heatmap) -> int:
    return len(figure.counts) if isinstance(figure, Histogram) else sum(map(len, figure.cells))
