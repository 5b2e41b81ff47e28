"""How the nodes of an ONNX model are connected, across the scopes of its subgraphs."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorql.core.tensor import Tensor


@dataclass(eq=False)
class Stored:
    """An initializer or a constant."""

    name: str
    scope: str
    """What goes in front of its name if another tensor has that too."""
    tensor: Tensor
    kind: str | None


@dataclass(eq=False)
class Edge:
    """A named value in a graph."""

    name: str
    stored: Stored | None = None
    producer: Node | None = None
    uses: list[tuple[Node, int]] = field(default_factory=list)
    """Each node that takes it, with the input's position."""


@dataclass(eq=False)
class Node:
    name: str
    domain: str
    """Empty for the standard operators."""
    op: str
    inputs: list[Edge | None]
    """None where an optional one is left out."""
    outputs: list[Edge | None]
    attributes: dict[str, object] = field(default_factory=dict)

    def input(self, slot: int | None) -> Edge | None:
        return self.inputs[slot] if slot is not None and slot < len(self.inputs) else None


@dataclass(eq=False)
class Scope:
    """A graph or the body of a function."""

    path: str
    """Such as `If_3.then_branch`. It is empty for the main graph."""
    outer: Scope | None = None
    domains: set[str] = field(default_factory=set)
    """Of the operators in use. A subgraph adds to those of the scope around it."""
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
        """In the nearest scope that defines it."""
        if name in self.edges or self.outer is None:
            return self.define(name)
        return self.outer.find(name)
