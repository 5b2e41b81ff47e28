"""A layout turns the passes of one run into a single pass on the tokens that both runs have."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.trace.graph import input_names
from tensorql.trace.tokens.axes import TokenAxes, viewed_shape
from tensorql.trace.tokens.joined import Stretch, joined, stretches_of
from tensorql.trace.tokens.passes import Passes
from tensorql.views.operations.reshape import reshaped

_NO_PASS = -1
Rows = dict[int, int]
"""`Rows` gives the row of a trace that holds one step in each pass. Those of no pass have negative keys."""


@dataclass(frozen=True, eq=False)
class StepTokens:
    """`StepTokens` says how a step holds its tokens. Steps of the same shapes share one."""

    axes: TokenAxes
    pairs: Array
    """`pairs` lists the pairs of tokens that both sides have in this step."""
    batch: Shape
    places: tuple[Array, Array]
    """`places` holds their places in this step's own tensors, on each side."""

    @property
    def viewed(self) -> Shape:
        return self.batch[0], self.axes.n_before, self.batch[1], self.axes.n_after

    @property
    def shape(self) -> Shape:
        return self.batch[0], *self.axes.before, self.batch[1], *self.axes.after

    @cached_property
    def stretches(self) -> tuple[list[Stretch], ...]:
        return tuple(stretches_of(places, self.batch[1]) for places in self.places)

    @cached_property
    def by_pass(self) -> tuple[dict[int, list[Stretch]], ...]:
        found: tuple[dict[int, list[Stretch]], ...] = {}, {}
        for side, stretches in enumerate(self.stretches):
            for stretch in stretches:
                found[side].setdefault(stretch.number, []).append(stretch)
        return found

    def joined(self, side: int, passes: Passes, tensors: Mapping[int, Tensor]) -> Tensor | None:
        """Return None if the step lacks a pass, or has another shape in one."""
        sources = {}
        for number in self.by_pass[side]:
            tensor = tensors.get(number)
            shape = tensor and viewed_shape(self.axes, tensor.shape, passes.passes[number].shape)
            if not tensor or not shape:
                return None
            sources[number] = reshaped(tensor, shape)
        return reshaped(joined(sources, self.stretches[side], self.viewed), self.shape)


def steps_of(trace: Snapshot, passes: Passes, as_they_are: Collection[str] = ()) -> dict[str, Rows]:
    """Group the rows by the name that each has within its pass, in the order of their first passes."""
    catalog = trace.catalog
    steps = catalog.column("step").tolist()
    found: dict[str, Rows] = {}
    for row in catalog.default_order.tolist():
        name = catalog.name[row]
        place = None if name in as_they_are else passes.place(name, steps[row])
        number, own_name = place or (_NO_PASS - max(0, steps[row]), name)
        found.setdefault(own_name, {}).setdefault(number, row)
    return found


@dataclass(frozen=True, eq=False)
class TokenLayout:
    side: int
    """`side` is 0 for the reference, and 1 for the actual."""
    passes: Passes
    tokens_of: Callable[[str], StepTokens | None]
    """`tokens_of` gives None for a step that does not line up by token."""

    def join(self, trace: Snapshot, as_they_are: Collection[str] = ()) -> tuple[Snapshot, list[int]]:
        """Return one row for each step, and the rows of `trace` that they stand for.

        A step that does not line up, or is named in `as_they_are`, keeps the tensor of its first pass.
        """
        steps = []
        for name, rows in steps_of(trace, self.passes, as_they_are).items():
            # What belongs to no pass, as an optimiser's state does not, keeps its own steps.
            steps += [(name, {key: row}) for key, row in rows.items()] if max(rows) < 0 else [(name, rows)]
        firsts = [rows[min(rows.keys() & self._passes_used or rows)] for _, rows in steps]
        tensors = []
        for (name, rows), first in zip(steps, firsts):
            tokens = None if name in as_they_are else self.tokens_of(name)
            of_passes = {number: trace.tensor(row) for number, row in rows.items()} if tokens else {}
            tensors.append(
                (tokens and tokens.joined(self.side, self.passes, of_passes)) or trace.tensor(first)
            )
        catalog = trace.catalog
        columns: dict[str, Any] = {
            key: column[firsts] for key, column in catalog.optional.items() if key != "problem"
        }
        columns["seq"] = np.arange(len(firsts))
        columns["step"] = [max(0, _NO_PASS - min(rows)) for _, rows in steps]
        columns["inputs"] = [self._inputs(trace, rows) for _, rows in steps]
        one_pass = Snapshot.of([name for name, _ in steps], tensors, **columns)
        return replace(
            trace, catalog=one_pass.catalog, tensor=one_pass.tensor, extents=one_pass.extents, identity=None
        ), firsts

    @cached_property
    def _passes_used(self) -> set[int]:
        tokens = self.tokens_of(self.passes.embedding)
        return set(tokens.by_pass[self.side] if tokens else ())

    def _inputs(self, trace: Snapshot, rows: Rows) -> str | None:
        """The last pass adds what reaches a step through a cache."""
        catalog = trace.catalog
        if catalog.column("inputs")[rows[min(rows)]] is None:
            return None
        names = set()
        for row in (rows[min(rows)], rows[max(rows)]):
            step = int(catalog.column("step")[row])
            names |= {(self.passes.place(name, step) or (0, name))[1] for name in input_names(catalog, row)}
        return json.dumps(sorted(names))
