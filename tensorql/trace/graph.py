"""The steps of a run, numbered in execution order, and what feeds each."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence

from tensorql.core.catalog import Catalog


def first_rows(catalog: Catalog) -> dict[str, int]:
    """Each name's first row, in execution order. Later forward passes repeat the names of the first."""
    rows: dict[str, int] = {}
    for row in catalog.default_order.tolist():
        rows.setdefault(catalog.name[row], row)
    return rows


class TraceGraph:
    def __init__(self, catalog: Catalog) -> None:
        rows = first_rows(catalog)
        self.names = list(rows)
        self.index = {name: step for step, name in enumerate(self.names)}
        at = list(rows.values())
        self.shapes, self.sizes = catalog.shape[at].tolist(), catalog.numel[at].tolist()
        self.ops, self.kinds = catalog.column("op")[at].tolist(), catalog.column("kind")[at].tolist()
        inputs = catalog.column("inputs")[at].tolist()
        self.is_known = 2 * inputs.count(None) < len(inputs)
        """Whether the run says what feeds what. If not, each step is taken to feed the next."""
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
        """What feeds these steps, as far back as the nearest `stops`, which are included."""
        return _reached(self.parents, steps, stops)

    def downstream(self, steps: Iterable[int], stops: Container[int]) -> set[int]:
        return _reached(self.children, steps, stops)

    def nearest_among(self, marked: Container[int]) -> list[frozenset[int]]:
        """For each step, the nearest marked steps that feed it."""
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
