"""`peek`: the values of one slice."""

from __future__ import annotations

from itertools import islice, product

import numpy as np

from tensorql.core.answer import Answer
from tensorql.core.errors import TensorQLError, did_you_mean, located
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import counted
from tensorql.language import values
from tensorql.language.ast import Statement
from tensorql.planner.binder import Context
from tensorql.planner.clauses import TABLE_CLAUSES, TablePresentation
from tensorql.planner.filter import select_tensors
from tensorql.statements.prepared import CostEstimate, Prepared, accept_only
from tensorql.views.slice import selected, sliced, subscript_key

MAX_ELEMENTS = 100_000


def prepare(statement: Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", *TABLE_CLAUSES))
    assert statement.target is not None
    clauses, name = statement.clauses, values.text(statement.target, "a tensor's name")
    snapshot = select_tensors(context.snapshot(statement.snapshots[0]), clauses.where, context.warnings)
    presentation = TablePresentation.bind(clauses, {"name": "text", "index": "list", "value": "number"})
    with located(statement.target.span):
        tensor, key = snapshot.tensor(_row_named(snapshot, name)), subscript_key(statement.subscripts)
        part, axes = sliced(tensor, key), selected(tensor.shape, key)
        if not tensor.dtype.numeric and snapshot.catalog.readable[_row_named(snapshot, name)]:
            raise TensorQLError(f"'{name}' holds {tensor.dtype.name} codes, which cannot be read as values")
        leading_only = presentation.limit is not None and not clauses.having and not clauses.order_by
        count = min(part.numel, presentation.limit or 0) if leading_only else part.numel
        if count > MAX_ELEMENTS:
            example = ", ".join([*["0"] * (len(tensor.shape) - 2), *[":8"] * min(2, len(tensor.shape))])
            message = f"peek shows at most {MAX_ELEMENTS:,} elements, not {count:,} of a {list(tensor.shape)}"
            raise TensorQLError(message, hints=[f"take a slice: {values.quoted(name)}[{example}]"])
    nbytes = count * tensor.dtype.itemsize

    def run() -> Answer:
        found = tensor.dtype.decode(part.read_flat(0, count)).tolist()
        indices = product(*(axis[:count] if isinstance(axis, range) else [axis] for axis in axes))
        table = {
            "name": [name] * count,
            "index": [list(index) for index in islice(indices, count)],
            "value": found,
        }
        summary = {"shape": list(part.shape), "dtype": tensor.dtype.name, "bytes_read": nbytes}
        return Answer("peek", presentation.apply(table), summary)

    return Prepared(
        run, lambda: CostEstimate([f"read {counted(count, 'element')} of '{name}'"], bytes_to_read=nbytes)
    )


def _row_named(snapshot: Snapshot, name: str) -> int:
    catalog = snapshot.catalog
    rows = np.flatnonzero(catalog.name == name)
    if not len(rows):
        raise TensorQLError(
            f"the snapshot has no tensor '{name}'", hints=did_you_mean(name, catalog.name[:20_000])
        )
    if len(rows) > 1:
        varying = [key for key in catalog.coordinates if len(set(catalog.optional[key][rows].tolist())) > 1]
        pins = ", ".join(f"{key}={catalog.optional[key][rows[0]]}" for key in varying)
        raise TensorQLError(
            f"there are {len(rows)} tensors named '{name}'", hints=[f"pin one, as in NAME[{pins}]"]
        )
    return int(rows[0])
