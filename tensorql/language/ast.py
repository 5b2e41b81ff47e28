"""Syntax nodes: immutable, and equal when they say the same thing, wherever they were written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tensorql.core.errors import Span


@dataclass(frozen=True)
class Node:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Name(Node):
    """A column, a snapshot or a bare word, in the case it was written in."""

    name: str


@dataclass(frozen=True, eq=False)
class Literal(Node):
    """None, a bool, a number or text. Where a snapshot is wanted, text is a path."""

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
    """`-`, `+`, `not` or `is null`."""
    operand: Node


@dataclass(frozen=True)
class Binary(Node):
    operator: str
    """One of `+ - * / % = != < <= > >= and or like contains matches in`. `between` is two comparisons."""
    left: Node
    right: Node


@dataclass(frozen=True)
class Call(Node):
    function: str
    """In lower case."""
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class Subquery(Node):
    """After `in`: a statement, or the name of a result."""

    source: Node


@dataclass(frozen=True)
class Members(Node):
    """A subquery once it is answered."""

    text: str
    kind: str
    values: frozenset[Any]
    is_whole: bool
    """False if some are unknown, so that nothing is surely absent."""
    has_null: bool


@dataclass(frozen=True)
class Constants(Node):
    """After `in`: a long list of texts, or of numbers. It is one node, so that no pass visits each item."""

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
    """`...` in a subscript."""


@dataclass(frozen=True)
class Index(Node):
    target: Node
    subscripts: tuple[Node, ...]


@dataclass(frozen=True)
class Option(Node):
    key: str
    """In lower case."""
    value: Node


@dataclass(frozen=True)
class Pinned(Node):
    snapshot: Node
    pins: tuple[Option, ...]


@dataclass(frozen=True)
class Runs(Node):
    """`a, b, c`: one snapshot, in which the coordinate `run` tells the members apart."""

    members: tuple[Node, ...]


@dataclass(frozen=True)
class Step(Node):
    """`rename` (pattern, template), `rename_by_node` (pattern), `keep` and `skip` (patterns),
    `map` (pattern, expression), `derive` (template, expression), `gather` (pattern, axis),
    `split` (pattern, list of templates, sizes or null, groups or null, axis), `stack` and `unstack`
    (pattern, template, axis), `sort` (patterns, key), `dequantize`, or `pick` (name) for `ref['name']`."""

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
    """None for `*`."""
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
    """The columns that an enclosing statement names, for which a verb may have to read more."""
    total: bool = False
    """Whether the one group comes from aggregates in `select` alone. It then has a row even over no rows."""
    written: dict[str, Span] = field(default_factory=dict, compare=False, repr=False)
    """The place of each clause that is present, by its keywords: `with`, `group by`."""


@dataclass(frozen=True)
class WatchpointCall(Node):
    condition: Name
    parameters: tuple[Option, ...]


@dataclass(frozen=True)
class Statement(Node):
    verb: str
    snapshots: tuple[Node, ...] = ()
    target: Node | None = None
    """What `ingest`, `let`, `drop`, `verify`, `set`, `show` or `peek` names; the path of `export`."""
    clauses: Clauses = Clauses()
    against: Node | None = None
    across: Name | None = None
    subscripts: tuple[Node, ...] = ()
    watchpoints: tuple[WatchpointCall, ...] = ()
    value: Node | None = None
    """Of `set`."""
    replace: bool = False
    source: Node | None = None
    """What `from` queries: a statement, a result's name or a snapshot. Of `let`, a statement."""
    plot: bool = False


@dataclass(frozen=True)
class Explain(Statement):
    explained: Statement = Statement("")
    analyze: bool = False


AnyNode = TypeVar("AnyNode", bound=Node)


def _branches(node: Node) -> Iterable[str]:
    """The fields that may hold other nodes."""
    return () if isinstance(node, Literal | Constants) else vars(node)


def children(node: Node) -> Iterator[Node]:
    for name in _branches(node):
        value = getattr(node, name)
        if isinstance(value, Node):
            yield value
        elif isinstance(value, tuple):
            yield from (item for item in value if isinstance(item, Node))


def walk(node: Node) -> Iterator[Node]:
    """`node` and everything under it, parents first."""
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
