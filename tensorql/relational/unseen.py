"""Say what the columns of a gate's condition do not see, for its failures and its warnings."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.aggregations.summary import Summary
from tensorql.core.dtypes import Array
from tensorql.core.errors import some_of
from tensorql.expr.evaluate import Columns
from tensorql.language import ast
from tensorql.relational.columns import TableColumns, TensorColumns, name_of
from tensorql.relational.group import GroupColumns
from tensorql.relational.result_columns import ResultColumns, tensor_rows


def names_in(expression: ast.Node) -> set[str]:
    return {name_of(node) for node in ast.walk(expression) if isinstance(node, ast.Name | ast.Call)}


def unseen_by(names: set[str], columns: Columns) -> Iterator[tuple[str, Array]]:
    """Yield each explanation for the columns that have been evaluated, with flags for its rows."""
    if isinstance(columns, ResultColumns):
        selected = [names_in(node) for heading, node in columns.expressions.items() if heading in names]
        for text, flags in unseen_by(names.union(*selected), columns.source):
            yield text, flags[columns.rows]
    elif isinstance(columns, GroupColumns):
        for text, flags in unseen_by(names, columns.members):
            yield text, np.isin(np.arange(columns.n_rows), columns.group_of_row[flags])
        if columns.metrics:
            yield from ((text, flags) for name, text, flags in columns.metrics.unseen if name in names)
    elif isinstance(columns, TensorColumns):
        yield from ((text, flags) for name, text, flags in columns.metrics.unseen if name in names)
    elif isinstance(columns, TableColumns):
        yield from ((text, flags) for name, text, flags in columns.unseen if name in names)


def ignored_warnings(columns: Columns, names: set[str], passed: Array) -> list[str]:
    """Warn of what is accepted on purpose, in the rows that passed."""
    found = tensor_rows(columns)
    if found is None:
        return []
    tensors, rows = found
    warnings = []
    for text, flags in _ignored(tensors, names):
        if labels := tensors.labels(rows[passed & flags[rows]]):
            warnings.append(text.format(some_of(labels)))
    return warnings


def _ignored(tensors: TensorColumns, names: set[str]) -> Iterator[tuple[str, Array]]:
    if not tensors.metrics.one_sided:
        for name, metric in DIFF_METRICS.items():
            if name in names and (spot := metric.ignores):
                text = f"{name} does not see {spot.unseen}, as in {{}}; also gate on {spot.remedy}"
                yield text, spot.rows(tensors.measured)
    elif not tensors.metrics.finite_only and names.isdisjoint(("n_inf", "n_posinf", "n_neginf")):
        # Attention masks hold -inf on purpose, so it does not fail a gate as NaN and +inf do.
        has_mask = tensors.measured.fields(Summary("ref"))["n_neginf"] > 0
        yield "the gate accepts the negative infinities in {}; n_inf counts them", has_mask
