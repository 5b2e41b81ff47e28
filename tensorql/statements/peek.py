"""`peek`: the values of one slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from tensorql.core.catalog import pins_text
from tensorql.core.errors import TensorQLError, did_you_mean, located
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.core.units import counted
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.physical import CostEstimate
from tensorql.execution.scanner import Scanner
from tensorql.expr.columns import TableColumns
from tensorql.expr.relation import Relation
from tensorql.expr.vector import Kind
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses, limit_of
from tensorql.planner.nodes import (
    PlanNode,
    SnapshotNode,
)
from tensorql.views.slice import selected, sliced, subscript_key

MAX_ELEMENTS = 100_000
_KINDS: dict[str, Kind] = {"name": "text", "index": "list", "value": "number"}


def bind(statement: n.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", *TABLE_CLAUSES))
    assert statement.target is not None
    clauses, name = statement.clauses, values.text(statement.target, "a tensor's name")
    source, limit = binder.subset(binder.snapshot(statement.snapshots[0]), clauses.where), limit_of(clauses)
    with located(statement.target.span):
        row, key = _row_named(source.snapshot, name), subscript_key(statement.subscripts)
        tensor = source.snapshot.tensor(row)
        part, axes = sliced(tensor, key), selected(tensor.shape, key)
        if not tensor.dtype.numeric and source.snapshot.catalog.readable[row]:
            raise TensorQLError(f"'{name}' holds {tensor.dtype.name} codes, which cannot be read as values")
        count = part.numel if limit is None or clauses.having or clauses.order_by else min(part.numel, limit)
        if count > MAX_ELEMENTS:
            example = ", ".join([*["0"] * (len(tensor.shape) - 2), *[":8"] * min(2, len(tensor.shape))])
            message = f"peek shows at most {MAX_ELEMENTS:,} elements, not {count:,} of a {list(tensor.shape)}"
            raise TensorQLError(message, hints=[f"take a slice: {values.quoted(name)}[{example}]"])
    return add_clauses(LogicalPeek(source, name, part, axes, count), clauses)


@dataclass(frozen=True, eq=False)
class LogicalPeek(Operator):
    input: SnapshotNode
    name: str
    part: Tensor
    axes: Sequence[int | range]
    """The positions of `part` along each axis of the whole tensor."""
    count: int
    reads_values = True

    def describe(self) -> str:
        return f"Peek {counted(self.count, 'element')} of {values.quoted(self.name)}"

    def empty(self) -> Relation:
        return Relation.of(TableColumns.of({}, _KINDS))

    def cost(self, scanner: Scanner) -> CostEstimate:
        return CostEstimate(bytes_to_read=self.count * self.part.dtype.itemsize)

    def produce(self, runtime: Runtime) -> Relation:
        dtype, count = self.part.dtype, self.count
        indices = product(*(axis[:count] if isinstance(axis, range) else [axis] for axis in self.axes))
        table = {
            "name": [self.name] * count,
            "index": [list(index) for index in islice(indices, count)],
            "value": dtype.decode(self.part.read_flat(0, count)).tolist(),
        }
        runtime.answer.summary = {
            "shape": list(self.part.shape),
            "dtype": dtype.name,
            "bytes_read": count * dtype.itemsize,
        }
        return Relation.of(TableColumns.of(table, _KINDS))


def _row_named(snapshot: Snapshot, name: str) -> int:
    catalog = snapshot.catalog
    rows = np.flatnonzero(catalog.name == name)
    if not len(rows):
        raise TensorQLError(
            f"the snapshot has no tensor '{name}'", hints=did_you_mean(name, catalog.name[:20_000])
        )
    if len(rows) > 1:
        named = catalog.take(rows)
        first = {key: named.values_of(key)[0] for key in named.coordinates if len(named.values_of(key)) > 1}
        pins = pins_text(first) or "step=0"
        raise TensorQLError(
            f"there are {len(rows)} tensors named '{name}'", hints=[f"pin one, as in NAME[{pins}]"]
        )
    return int(rows[0])
