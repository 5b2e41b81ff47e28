"""These types say how the nodes of an ONNX model are connected, across the scopes of its subgraphs."""

from __future__ import annotations

from dataclasses import field

from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor


@dataclass(eq=False)
class Stored:
    """A `Stored` tensor is an initializer or a constant."""

    name: str
    scope: str
    """`scope` goes in front of its name if another tensor has that name too."""
    tensor: Tensor
    kind: str | None


@dataclass(eq=False)
class Edge:
    """An `Edge` is a named value in a graph."""

    name: str
    stored: Stored | None = None
    producer: Node | None = None
    uses: list[tuple[Node, int]] = field(default_factory=list)
    """`uses` holds each node that takes it, with the input's position."""


@dataclass(eq=False)
class Node:
    name: str
    domain: str
    """`domain` is empty for the standard operators."""
    op: str
    inputs: list[Edge | None]
    """`inputs` has None where an optional one is left out."""
    outputs: list[Edge | None]
    attributes: dict[str, object] = field(default_factory=dict)

    def input(self, slot: int | None) -> Edge | None:
        return self.inputs[slot] if slot is not None and slot < len(self.inputs) else None


@dataclass(eq=False)
class Scope:
    """A `Scope` is a graph or the body of a function."""

    path: str
    """`path` is text such as `If_3.then_branch`. It is empty for the main graph."""
    outer: Scope | None = None
    domains: set[str] = field(default_factory=set)
    """`domains` holds those of the operators in use. A subgraph adds to those of the scope around it."""
    depth: int = 0
    edges: dict[str, Edge] = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        return f"{self.path}." if self.path else ""

    def inner(self, path: str) -> Scope:
        return Scope(path, self, self.domains, self.depth + 1)

    def define(self, name: str) -> Edge:
        if name not in self.edges:
            self.edges[name] = Edge(name)
        return self.edges[name]

    def find(self, name: str) -> Edge:
        """Return the edge with this name, from the nearest scope that defines it."""
        if name in self.edges or self.outer is None:
            return self.define(name)
        return self.outer.find(name)
