"""What `hist` and `heatmap` share: their `limit` counts pictures, not the rows of their bins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.expr.columns import TableColumns
from tensorql.expr.headings import columns_in, conjuncts
from tensorql.expr.relation import Relation
from tensorql.language import ast as n
from tensorql.planner.clauses import limit_of, resolve_aliases


def chosen_pictures(labels: Sequence[str], clauses: n.Clauses) -> Array:
    """The numbers of the pictures to draw. What `having` says of names applies before `limit` counts."""
    limit = limit_of(clauses)
    if limit is None:
        return np.arange(len(labels))
    pictures = Relation.of(TableColumns.of({"name": list(labels)}, {"name": "text"}))
    for predicate in conjuncts(resolve_aliases(replace(clauses, group_by=None)).having):
        if columns_in(predicate) <= {"name"}:
            pictures = pictures.filter(predicate)
    return pictures.limit(limit).rows
