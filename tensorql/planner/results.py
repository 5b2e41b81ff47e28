"""A statement's rows can be the source of further clauses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorql.answer.answer import Answer
from tensorql.core.records import dataclass
from tensorql.language import ast
from tensorql.language.unparse import unparse
from tensorql.planner.nodes import ClauseNode, GroupKeys, LogicalGroup, LogicalProject, LogicalSource, RowNode
from tensorql.relational.relation import Relation


@dataclass(frozen=True, eq=False)
class NamedResult:
    """`let` keeps a statement's rows before `select`, with the states behind their metrics."""

    verb: str
    root: LogicalProject
    relation: Relation
    answer: Answer
    nbytes: int
    """`nbytes` is the memory that it takes from every later statement."""


@dataclass(frozen=True, eq=False)
class LogicalFrom(ClauseNode, LogicalSource):
    """`input` gives the inner statement's rows before `select`. Its columns are made when asked for."""

    inner: tuple[LogicalProject]
    """`inner` is in a tuple, since it is a description and no input."""
    where: ast.Node | None
    verb: str
    """`verb` is that of the innermost statement."""
    shows_where_columns = True

    @property
    def shown(self) -> Mapping[str, ast.Node]:
        return self.inner[0].columns

    def apply(self, relation: Relation) -> Relation:
        rows = relation.as_result(self.shown, self.inner[0].selected)
        return rows.filter(self.where).as_result({}, False) if self.where else rows

    def expressions(self) -> Sequence[ast.Node]:
        return [*self.shown.values(), *filter(None, [self.where])]

    def describe(self) -> str:
        return f"From {', '.join(self.shown)}" + (f" where {unparse(self.where)}" if self.where else "")

    def default_columns(self, keys: GroupKeys) -> Sequence[ast.Node]:
        if keys is None:
            return (
                [ast.Name(heading) for heading in self.shown] if self._selected else list(self.shown.values())
            )
        if source := self._ungrouped_source():
            return source.default_columns(keys)
        return [*keys, ast.Name("count"), *([ast.Name("status")] if "status" in self.shown else [])]

    def every_column(self, keys: GroupKeys) -> Sequence[ast.Node]:
        source = self._ungrouped_source()
        return source.every_column(keys) if source and keys is not None else self.default_columns(keys)

    @property
    def _selected(self) -> bool:
        return self.inner[0].selected

    def _ungrouped_source(self) -> LogicalSource | None:
        """Return the node that made the rows, if they are still as it made them and so pool as its own do."""
        node: RowNode = self.inner[0]
        while not isinstance(node, LogicalSource | LogicalGroup):
            assert isinstance(node, ClauseNode)
            node = node.input
        return None if self._selected or isinstance(node, LogicalGroup) else node
