"""Syntax nodes are immutable. They are equal when they say the same thing, wherever they were written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import field, replace
from typing import Any, TypeVar

from tensorql.core.errors import Span
from tensorql.core.records import dataclass


@dataclass(frozen=True)
class Node:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Name(Node):
    """A name is a column, a snapshot or a bare word, in the case that it was written in."""

    name: str


@dataclass(frozen=True, eq=False)
class Literal(Node):
    """A literal is None, a bool, a number or text. Where a snapshot is wanted, text is a path."""

    value: Any

    # 1, 1.0 and true are equal in Python, yet `x * 1` and `x * 1.0` are different views.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Parameter(Node):
    name: str


@dataclass(frozen=True)
class ListOf(Node):
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Unary(Node):
    operator: str
    """`operator` is `-`, `+`, `not` or `is null`."""
    operand: Node


@dataclass(frozen=True)
class Binary(Node):
    operator: str
    """It is one of `+ - * / % = != < <= > >= and or like contains matches in`.

    `between` is two comparisons.
    """
    left: Node
    right: Node


@dataclass(frozen=True)
class Call(Node):
    function: str
    """`function` is in lower case."""
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class Subquery(Node):
    """A subquery follows `in`. It is a statement, or the name of a result."""

    source: Node


@dataclass(frozen=True)
class Members(Node):
    """`Members` take the place of a subquery once it is answered."""

    text: str
    kind: str
    values: frozenset[Any]
    is_whole: bool
    """`is_whole` is False if some members are unknown, so that nothing is surely absent."""
    has_null: bool


@dataclass(frozen=True)
class Constants(Node):
    """A long list of texts or numbers after `in` is one node, so that no pass visits each item."""

    kind: str
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Case(Node):
    conditions: tuple[Node, ...]
    results: tuple[Node, ...]
    otherwise: Node | None


@dataclass(frozen=True)
class Slice(Node):
    start: Node | None
    stop: Node | None
    step: Node | None


@dataclass(frozen=True)
class AllAxes(Node):
    """This is `...` in a subscript."""


@dataclass(frozen=True)
class Index(Node):
    target: Node
    subscripts: tuple[Node, ...]


@dataclass(frozen=True)
class Option(Node):
    key: str
    """`key` is in lower case."""
    value: Node


@dataclass(frozen=True)
class Pinned(Node):
    snapshot: Node
    pins: tuple[Option, ...]


@dataclass(frozen=True)
class Runs(Node):
    """`a, b, c` is one snapshot, in which the coordinate `run` tells the members apart."""

    members: tuple[Node, ...]


@dataclass(frozen=True)
class Step(Node):
    """A step of a view has these arguments, by its verb.

    - `rename`: a pattern and a template. `rename_by_node`: a pattern.
    - `keep` and `skip`: patterns. `pick`, which is `ref['name']`: the name.
    - `map`: a pattern and an expression. `derive`: a template and an expression.
    - `gather`: a pattern and an axis. `stack` and `unstack`: a pattern, a template and an axis.
    - `split`: a pattern, a list of templates, sizes or null, groups or null, and an axis.
    - `sort`: patterns and a key. `sort_like` adds a snapshot. `dequantize` has none.
    - `merge`: the snapshot of an adapter.
    """

    verb: str
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class View(Node):
    snapshot: Node
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Allowance(Node):
    status: Name
    pattern: Node | None


@dataclass(frozen=True)
class Ordering(Node):
    expression: Node
    descending: bool


@dataclass(frozen=True)
class Selection(Node):
    expression: Node | None
    """`expression` is None for `*`."""
    alias: str | None


@dataclass(frozen=True)
class Clauses(Node):
    where: Node | None = None
    options: tuple[Option, ...] = ()
    allow: tuple[Allowance, ...] = ()
    per_axis: tuple[Node, ...] = ()
    group_by: tuple[Node, ...] | None = None
    expect: Node | None = None
    label: Node | None = None
    having: Node | None = None
    order_by: tuple[Ordering, ...] = ()
    limit: Node | None = None
    select: tuple[Selection, ...] = ()
    into: Node | None = None
    named_outside: tuple[Name, ...] = ()
    """`named_outside` holds the columns that an enclosing statement names, which a verb may have to read."""
    total: bool = False
    """`total` says that the one group comes from aggregates in `select`. It has a row even over no rows."""
    written: dict[str, Span] = field(default_factory=dict, compare=False, repr=False)
    """`written` gives the place of each clause that is present, by its keywords, such as `group by`."""


@dataclass(frozen=True)
class WatchpointCall(Node):
    condition: Name
    parameters: tuple[Option, ...]


@dataclass(frozen=True)
class Statement(Node):
    verb: str
    snapshots: tuple[Node, ...] = ()
    target: Node | None = None
    """`target` is what `ingest`, `let`, `drop`, `verify`, `set`, `show` or `peek` names, or a path."""
    clauses: Clauses = Clauses()
    against: Node | None = None
    across: Name | None = None
    subscripts: tuple[Node, ...] = ()
    watchpoints: tuple[WatchpointCall, ...] = ()
    value: Node | None = None
    """`value` is what `set` assigns."""
    replace: bool = False
    source: Node | None = None
    """`source` is the statement, result or snapshot that `from` queries, or what `let` names."""
    plot: bool = False


@dataclass(frozen=True)
class Explain(Statement):
    explained: Statement = Statement("")
    analyze: bool = False


AnyNode = TypeVar("AnyNode", bound=Node)


def _branches(node: Node) -> Iterable[str]:
    """Return the fields that may hold other nodes."""
    return () if isinstance(node, Literal | Constants) else vars(node)


def children(node: Node) -> Iterator[Node]:
    for name in _branches(node):
        value = getattr(node, name)
        if isinstance(value, Node):
            yield value
        elif isinstance(value, tuple):
            yield from (item for item in value if isinstance(item, Node))


def walk(node: Node) -> Iterator[Node]:
    """Yield `node` and everything under it, parents first."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed(list(children(current)))


def map_children(node: AnyNode, change: Callable[[Node], Node]) -> AnyNode:
    changed: dict[str, Any] = {}
    for name in _branches(node):
        value = getattr(node, name)
        if isinstance(value, Node):
            changed[name] = change(value)
        elif isinstance(value, tuple):
            changed[name] = tuple(change(item) for item in value)
    return replace(node, **changed) if changed else node
