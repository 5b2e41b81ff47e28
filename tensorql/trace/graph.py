"""The steps of a run are numbered in execution order, and each knows what feeds it."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence

from tensorql.core.catalog import Catalog


def first_rows(catalog: Catalog) -> dict[str, int]:
    """Return each name's first row, in execution order. Later forward passes repeat the names."""
    rows: dict[str, int] = {}
    for row in catalog.default_order.tolist():
        rows.setdefault(catalog.name[row], row)
    return rows


def input_names(catalog: Catalog, row: int) -> tuple[str, ...]:
    return tuple(json.loads(catalog.column("inputs")[row] or "[]"))


class TraceGraph:
    def __init__(self, catalog: Catalog) -> None:
        rows = first_rows(catalog)
        self.names = list(rows)
        self.index = {name: step for step, name in enumerate(self.names)}
        at = list(rows.values())
        self.shapes = catalog.shape[at].tolist()
        self.sizes = catalog.numel[at].tolist()
        self.ops = catalog.column("op")[at].tolist()
        self.kinds = catalog.column("kind")[at].tolist()
        inputs = catalog.column("inputs")[at].tolist()
        self.is_known = 2 * inputs.count(None) < len(inputs)
        """Where a run does not say what feeds what, each step is taken to feed the next."""
        self.has_inputs = [text is not None for text in inputs]
        self.parents: list[list[int]] = []
        self.children: list[list[int]] = [[] for _ in at]
        for step, text in enumerate(inputs):
            named = [step - 1] if text is None else [self.index.get(name, -1) for name in json.loads(text)]
            self.parents.append([parent for parent in named if 0 <= parent < step])
            for parent in self.parents[-1]:
                self.children[parent].append(step)

    def __len__(self) -> int:
        return len(self.names)

    def upstream(self, steps: Iterable[int], stops: Container[int]) -> set[int]:
        """Return what feeds these steps, as far back as the nearest `stops`, which are included."""
        return _reached(self.parents, steps, stops)

    def downstream(self, steps: Iterable[int], stops: Container[int]) -> set[int]:
        return _reached(self.children, steps, stops)

    def nearest_among(self, marked: Container[int]) -> list[frozenset[int]]:
        """For each step, return the nearest marked steps that feed it."""
        nearest: list[frozenset[int]] = []
        for parents in self.parents:
            found = [frozenset([parent]) if parent in marked else nearest[parent] for parent in parents]
            nearest.append(found[0] if len(found) == 1 else frozenset().union(*found))
        return nearest


def _reached(edges: Sequence[Sequence[int]], starts: Iterable[int], stops: Container[int]) -> set[int]:
    reached: set[int] = set()
    pending = [other for start in starts for other in edges[start]]
    while pending:
        if (step := pending.pop()) not in reached:
            reached.add(step)
            pending += [] if step in stops else edges[step]
    return reached
