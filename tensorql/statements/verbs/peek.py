"""`peek` gives the values of one slice, of one snapshot or of two side by side."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice, product

import numpy as np

from tensorql.answer.answer import Table
from tensorql.answer.summary import AnswerSummary, Peeked
from tensorql.core.boxes import Shape
from tensorql.core.catalog import pins_text
from tensorql.core.errors import TensorQLError, did_you_mean, located
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.core.units import counted
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.physical import CostEstimate
from tensorql.execution.scan.scanner import Scanner
from tensorql.expr.vector import Kind
from tensorql.language import ast, values
from tensorql.language.unparse import unparse_source
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses, limit_of
from tensorql.planner.nodes import PlanNode, SnapshotNode
from tensorql.relational.columns import TableColumns
from tensorql.relational.relation import Relation
from tensorql.views.operations.slice import selected, sliced
from tensorql.views.steps.arguments import subscript_key

MAX_ELEMENTS = 100_000
_PER_ELEMENT = 400
_KINDS: dict[str, Kind] = {"name": "text", "index": "list", "value": "number"}
_PAIR_KINDS: dict[str, Kind] = {
    "name": "text",
    "index": "list",
    **dict.fromkeys(("ref_value", "act_value", "abs_err"), "number"),
}


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", *TABLE_CLAUSES))
    assert statement.target is not None
    clauses = statement.clauses
    name = values.text(statement.target, "a tensor's name")
    sources = tuple(binder.subset(binder.snapshot(node), clauses.where) for node in statement.snapshots)
    with located(statement.target.span):
        tensors = [_tensor_named(source.snapshot, name, statement) for source in sources]
        shape = tensors[0].shape
        key = subscript_key(statement.subscripts)
        limit = limit_of(clauses)
        if tensors[-1].shape != shape:
            message = f"'{name}' is {list(shape)} on one side and {list(tensors[-1].shape)} on the other"
            raise TensorQLError(message, hints=["peek at each side alone, or ask 'why' how they correspond"])
        parts = tuple(sliced(tensor, key) for tensor in tensors)
        count = parts[0].numel
        count = count if limit is None or clauses.having or clauses.order_by else min(count, limit)
        if count > MAX_ELEMENTS:
            message = f"peek shows at most {MAX_ELEMENTS:,} elements, not {count:,} of a {list(shape)}"
            raise TensorQLError(message, hints=[f"take a slice: {_example(statement, name, shape)}"])
    return add_clauses(LogicalPeek(sources, name, parts, selected(shape, key), count), clauses)


@dataclass(frozen=True, eq=False)
class LogicalPeek(Operator):
    sources: tuple[SnapshotNode, ...]
    name: str
    parts: tuple[Tensor, ...]
    axes: Sequence[int | range]
    """`axes` holds the positions of the parts along each axis of the whole tensor."""
    count: int
    reads_values = True

    @property
    def inputs(self) -> Sequence[PlanNode]:
        return self.sources

    @property
    def _nbytes(self) -> int:
        return sum(self.count * part.dtype.itemsize for part in self.parts)

    def describe(self) -> str:
        return f"Peek {counted(self.count, 'element')} of {values.quoted(self.name)}"

    def empty(self) -> Relation:
        return self._relation({})

    def most_rows(self) -> int:
        return self.count

    def own_memory(self) -> int:
        return _PER_ELEMENT * self.count

    def cost(self, scanner: Scanner) -> CostEstimate:
        return CostEstimate(bytes_to_read=self._nbytes)

    def produce(self, runtime: Runtime) -> Relation:
        first = self.parts[0]
        count = self.count
        indices = product(*(axis[:count] if isinstance(axis, range) else [axis] for axis in self.axes))
        table: Table = {"name": [self.name] * count, "index": [list(at) for at in islice(indices, count)]}
        sides = [part.dtype.decode(part.read_flat(0, count)).tolist() for part in self.parts]
        table |= {"value": sides[0], "ref_value": sides[0], "act_value": sides[-1]}
        table["abs_err"] = [abs(act - ref) if act != ref else 0.0 for ref, act in zip(sides[0], sides[-1])]
        peeked = Peeked(list(first.shape), first.dtype.name)
        runtime.answer.summary = AnswerSummary(
            peeked=peeked, complete=count == first.numel, bytes_read=self._nbytes
        )
        return self._relation(table)

    def _relation(self, table: Table) -> Relation:
        return Relation.of(TableColumns.of(table, _KINDS if len(self.parts) == 1 else _PAIR_KINDS))


def _tensor_named(snapshot: Snapshot, name: str, statement: ast.Statement) -> Tensor:
    catalog = snapshot.catalog
    rows = np.flatnonzero(catalog.name == name)
    if not len(rows):
        hints = did_you_mean(name, catalog.name[:20_000])
        if (row := next((row for row, other in enumerate(catalog.name) if name in other), None)) is not None:
            hints = [f"try: {_example(statement, catalog.name[row], catalog.shape[row])}"]
        raise TensorQLError(f"the snapshot has no tensor '{name}'", hints=hints)
    if len(rows) > 1:
        named = catalog.take(rows)
        first = {key: named.values_of(key)[0] for key in named.coordinates if len(named.values_of(key)) > 1}
        pins = pins_text(first) or "step=0"
        raise TensorQLError(
            f"there are {len(rows)} tensors named '{name}'", hints=[f"pin one, as in NAME[{pins}]"]
        )
    tensor = snapshot.tensor(int(rows[0]))
    if not tensor.dtype.numeric and catalog.readable[rows[0]]:
        raise TensorQLError(f"'{name}' holds {tensor.dtype.name} codes, which cannot be read as values")
    return tensor


def _example(statement: ast.Statement, name: str, shape: Shape) -> str:
    """Return the statement for a corner of that tensor."""
    n_sliced = min(len(shape), 2 if len(statement.snapshots) == 1 else 1)
    corner = ", ".join([*["0"] * (len(shape) - n_sliced), *[":8"] * n_sliced])
    sources = " ".join(map(unparse_source, statement.snapshots))
    return f"peek {sources} {values.quoted(name)}" + (f"[{corner}]" if shape else "")
