"""The nodes of a logical plan are frozen, and hold catalogs but no values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from tensorql.aggregations.aggregation import Aggregation
from tensorql.answer.answer import Sides
from tensorql.answer.summary import Aligned
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.units import counted
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.expr.headings import names
from tensorql.language import ast, values
from tensorql.language.unparse import unparse, unparse_option
from tensorql.plain.pairs import ValuePair
from tensorql.planner.comparison import Comparison
from tensorql.planner.judged_values import JoinedValues
from tensorql.planner.request import Request
from tensorql.relational.columns import CatalogColumns
from tensorql.relational.group import NoRowsColumns
from tensorql.relational.join import Join
from tensorql.relational.relation import Relation

GroupKeys = tuple[ast.Node, ...] | None
"""These are the expressions of `group by`, or None without that clause."""


class PlanNode(ABC):
    @property
    def inputs(self) -> Sequence[PlanNode]:
        return [value for value in vars(self).values() if isinstance(value, PlanNode)]

    @property
    @abstractmethod
    def schema(self) -> Sequence[str]:
        """Return the columns that the node above may name."""

    @abstractmethod
    def describe(self) -> str:
        """Return the node's line in `explain`."""

    def note(self) -> str:
        """Return what `explain` prints beside that line."""
        return ""

    def most_rows(self) -> int | None:
        """Return how many rows it may make, if those are not the tensors or slices that it is given."""
        return None

    def own_memory(self) -> int:
        """Return the bytes that it holds beside the states of its scan, and beside its printed rows."""
        return 0

    def walk(self) -> Iterator[PlanNode]:
        yield self
        for node in self.inputs:
            yield from node.walk()


@dataclass(frozen=True, eq=False)
class LogicalPlan:
    """A logical plan is one statement, bound."""

    verb: str
    text: str
    root: PlanNode
    warnings: Sequence[str] = ()
    label: str | None = None
    into: str | None = None
    seconds: float = 0.0
    """`seconds` is the time that binding took."""
    bytes_read: int = 0
    """`bytes_read` counts what was read by the subqueries that binding ran."""
    plot: bool = False
    aligned: Aligned | None = None
    """`aligned` holds the view that `align` applied."""
    sides: Sides | None = None
    standalone: Callable[[str], str | None] | None = None


# Snapshots are the leaves of a plan.


@dataclass(frozen=True, eq=False)
class SnapshotNode(PlanNode):
    snapshot: Snapshot

    @property
    def schema(self) -> Sequence[str]:
        return list(CATALOG_COLUMNS)

    def note(self) -> str:
        return counted(len(self.snapshot.catalog), "tensor")


@dataclass(frozen=True, eq=False)
class LogicalStored(SnapshotNode):
    name: str

    def describe(self) -> str:
        return f"Stored {self.name}"


@dataclass(frozen=True, eq=False)
class LogicalFile(SnapshotNode):
    path: str

    def describe(self) -> str:
        return f"File {values.quoted(self.path)}"


@dataclass(frozen=True, eq=False)
class LogicalLive(SnapshotNode):
    type_name: str

    def describe(self) -> str:
        return f"Python {self.type_name}"


@dataclass(frozen=True, eq=False)
class LogicalSeries(SnapshotNode):
    members: tuple[SnapshotNode, ...]
    coordinates: tuple[str, ...]

    @property
    def inputs(self) -> Sequence[PlanNode]:
        return self.members

    def describe(self) -> str:
        return f"Series by {', '.join(self.coordinates)}"


@dataclass(frozen=True, eq=False)
class LogicalPin(SnapshotNode):
    input: SnapshotNode
    pins: tuple[ast.Option, ...]

    def describe(self) -> str:
        return f"Pin {', '.join(map(unparse_option, self.pins))}"


@dataclass(frozen=True, eq=False)
class LogicalTokens(SnapshotNode):
    input: SnapshotNode
    place_of: Callable[[str], str | None]
    """`place_of` says at which tokens the two sides of a step differ."""

    def describe(self) -> str:
        return "Align by token"


@dataclass(frozen=True, eq=False)
class LogicalView(SnapshotNode):
    input: SnapshotNode
    steps: tuple[ast.Step, ...]

    def describe(self) -> str:
        return f"View {' | '.join(map(unparse, self.steps))}"


@dataclass(frozen=True, eq=False)
class LogicalSubset(SnapshotNode):
    """This is `where` in a statement that takes a snapshot whole, such as `ingest`."""

    input: SnapshotNode
    where: ast.Node

    def describe(self) -> str:
        return f"Filter {unparse(self.where)}"


# These nodes give rows.


class RowNode(PlanNode):
    @abstractmethod
    def empty(self) -> Relation:
        """Return the node's output for no rows. Building it checks the names and types in its expressions."""

    @property
    def schema(self) -> Sequence[str]:
        return self.empty().columns.names()


@dataclass(frozen=True, eq=False)
class LogicalJoin(RowNode):
    sources: tuple[SnapshotNode, ...]
    join: Join
    across: str | None
    beside: JoinedValues
    judged: Sequence[ValuePair]
    """`judged` holds the plain values and unread parts that have rows in the join."""

    @property
    def inputs(self) -> Sequence[PlanNode]:
        return self.sources

    def empty(self) -> Relation:
        return Relation.of(CatalogColumns(self.join, self.join.ref_rows[:0]))

    def describe(self) -> str:
        if self.across:
            return f"Join by name, across {self.across}"
        return "Catalog" if self.join.one_sided else f"Join by {', '.join(['name', *self.join.coordinates])}"

    def note(self) -> str:
        tensors = counted(len(self.join) - len(self.judged), "tensor")
        return f"{tensors}, and {counted(len(self.judged), 'other row')}" if self.judged else tensors


@dataclass(frozen=True, eq=False)
class LogicalWhere(RowNode):
    """This node applies `where` and `allow`, which the catalogs decide."""

    input: LogicalJoin
    clauses: ast.Clauses
    comparison: Comparison

    def empty(self) -> Relation:
        return self.input.empty()

    def describe(self) -> str:
        parts = [unparse(self.clauses.where)] if self.clauses.where else []
        for allowance in self.clauses.allow:
            pattern = f" {unparse(allowance.pattern)}" if allowance.pattern else ""
            parts.append(f"allow {allowance.status.name.lower()}{pattern}")
        return f"Filter {', '.join(parts)}" if parts else "Every tensor"

    def note(self) -> str:
        return f"{len(self.comparison.rows):,} of {counted(len(self.comparison.join), 'tensor')}"


@dataclass(frozen=True)
class EarlyStop:
    """The scan may end once this many rows have passed the predicate."""

    count: int
    predicate: ast.Node | None


@dataclass(frozen=True)
class BestRows:
    """Of the rows that pass the predicate, only the first `count` in this order are needed."""

    count: int
    predicate: ast.Node | None
    orderings: tuple[ast.Ordering, ...]


@dataclass(frozen=True, eq=False)
class LogicalAggregate(RowNode):
    """This node is one scan of the values. The optimiser's rules set the fields that have defaults."""

    input: LogicalWhere
    aggregations: tuple[Aggregation, ...]
    against: SnapshotNode | None = None
    baseline: Comparison | None = None
    """`baseline` holds the same rows, with the snapshot after `against` as the actual."""
    pruned: bool = False
    skips_by_digest: bool = False
    early_stop: EarlyStop | None = None
    best: BestRows | None = None
    shared: tuple[Request, ...] = ()
    """`shared` holds what the statements that run with this one will ask for."""

    @property
    def comparison(self) -> Comparison:
        return self.input.comparison

    def requests(self) -> list[Request]:
        """Return the scan itself, and then that of the baseline."""
        requests = [self.comparison.request(self.aggregations)]
        if self.baseline:
            requests.append(self.baseline.request([self.comparison.options.differences]))
        return requests

    def empty(self) -> Relation:
        columns = self.comparison.without_values()
        if self.baseline:
            columns.measured.baseline = self.baseline.without_values().measured
        return Relation.of(columns)

    def describe(self) -> str:
        written = self.input.clauses
        parts = ["Aggregate"]
        if written.options:
            parts.append(f"with {', '.join(map(unparse_option, written.options))}")
        if written.per_axis:
            parts.append(f"per axis {', '.join(map(unparse, written.per_axis))}")
        if self.early_stop:
            parts.append(f"until {counted(self.early_stop.count, 'row')}")
        if self.best:
            parts.append(f"keeping the best {counted(self.best.count, 'row')}")
        return " ".join(parts)


class LogicalSource(RowNode):
    """A source is a statement's own node, to whose rows the shared clauses apply."""

    shows_where_columns: ClassVar[bool] = False
    """This says whether its rows have the catalog columns, so that those which `where` names can be shown."""

    def default_columns(self, keys: GroupKeys) -> Sequence[ast.Node]:
        """Return the columns without `select`."""
        return names(*self.schema) if keys is None else [*keys, ast.Name("count")]

    def every_column(self, keys: GroupKeys) -> Sequence[ast.Node]:
        """Return the columns of `select *`."""
        return self.default_columns(keys)


@dataclass(frozen=True, eq=False)
class LogicalMetrics(LogicalSource):
    """The rows of this source are its scan's, in order. Its metrics are computed only when named."""

    input: LogicalAggregate
    shows_where_columns = True
    can_stop_early: ClassVar[bool] = True

    def empty(self) -> Relation:
        return self.input.empty()


# These nodes apply the shared clauses.


@dataclass(frozen=True, eq=False)
class ClauseNode(RowNode):
    input: RowNode

    @abstractmethod
    def apply(self, relation: Relation) -> Relation: ...

    @abstractmethod
    def expressions(self) -> Sequence[ast.Node]: ...

    def empty(self) -> Relation:
        return self.apply(self.input.empty())


@dataclass(frozen=True, eq=False)
class LogicalGroup(ClauseNode):
    keys: tuple[ast.Node, ...]
    total: bool = False
    """`total` says whether there is a row even if there is nothing to group."""

    def apply(self, relation: Relation) -> Relation:
        groups = relation.group(self.keys)
        if self.total and not len(groups.rows):
            return replace(Relation.of(NoRowsColumns(groups.columns)), gate=groups.gate)
        return groups

    def expressions(self) -> Sequence[ast.Node]:
        return self.keys

    def describe(self) -> str:
        return f"Group by {', '.join(map(unparse, self.keys)) or '()'}"


@dataclass(frozen=True, eq=False)
class LogicalGate(ClauseNode):
    expect: ast.Node

    def apply(self, relation: Relation) -> Relation:
        return relation.judge(self.expect)

    def expressions(self) -> Sequence[ast.Node]:
        return [self.expect]

    def describe(self) -> str:
        return f"Gate {unparse(self.expect)}"


@dataclass(frozen=True, eq=False)
class LogicalFilter(ClauseNode):
    predicate: ast.Node

    def apply(self, relation: Relation) -> Relation:
        return relation.filter(self.predicate)

    def expressions(self) -> Sequence[ast.Node]:
        return [self.predicate]

    def describe(self) -> str:
        return f"Filter {unparse(self.predicate)}"


@dataclass(frozen=True, eq=False)
class LogicalSort(ClauseNode):
    orderings: tuple[ast.Ordering, ...]

    def apply(self, relation: Relation) -> Relation:
        return relation.sort(self.orderings)

    def expressions(self) -> Sequence[ast.Node]:
        return [ordering.expression for ordering in self.orderings]

    def describe(self) -> str:
        keys = (unparse(key.expression) + (" desc" if key.descending else "") for key in self.orderings)
        return f"Sort {', '.join(keys)}"


@dataclass(frozen=True, eq=False)
class LogicalLimit(ClauseNode):
    count: int

    def apply(self, relation: Relation) -> Relation:
        return relation.limit(self.count)

    def expressions(self) -> Sequence[ast.Node]:
        return []

    def describe(self) -> str:
        return f"Limit {self.count:,}"


@dataclass(frozen=True, eq=False)
class LogicalProject(ClauseNode):
    columns: Mapping[str, ast.Node]
    selected: bool = False
    """`selected` says whether `select` chose the columns."""

    def apply(self, relation: Relation) -> Relation:
        return relation.project(self.columns)

    def expressions(self) -> Sequence[ast.Node]:
        return list(self.columns.values())

    def describe(self) -> str:
        return f"Project {', '.join(self.columns)}"
