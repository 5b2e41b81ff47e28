"""The gradients of a recorded run become steps too, which are recorded and replayed as the others are.

`STEP:grad` is all that flows into a step. `PATH:grad_input` is the share that one module hands to its
argument, so that an error is known by its module though several modules take that argument.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tensorql.capture.names import gradient_name
from tensorql.capture.recorder import GRADIENT, Gradient, Recorder, Row
from tensorql.core.records import dataclass
from tensorql.runtimes.torch.autograd_graph import Edge, edge_of, is_tracked, marks_above
from tensorql.trace.precision import precision_named


@dataclass(eq=False)
class _Mark:
    name: str
    columns: Mapping[str, Any]
    step: Row | None
    """`step` is None for a module's share."""
    view: Any
    """A tensor that is a view leaves the graph if it is written to, and so is kept to see whether it was."""
    version: int
    anchor: Any
    """A gradient of zero through `anchor` reaches the mark even if the run has cut it off."""


class GradientSteps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._marks: dict[Edge, _Mark] = {}
        self._taken: set[Edge] = set()
        self._above: dict[Edge, frozenset[_Mark]] = {}
        self._hooks: list[Any] = []
        self.names: set[str] = set()
        """`names` holds the gradients that could be recorded."""
        self.attached: list[Any] = []
        """`attached` holds the leaves that were added to the graph."""

    def of_step(self, row: Row, value: Any, replacement: Any) -> Any:
        """`value` was recorded as `row`. Return what the run goes on with in place of `replacement`."""
        if self._is_cut_off(gradient_name(row.name), value):
            value = replacement = self._attached(replacement)
        if not is_tracked(value):
            return replacement
        # The user's own hooks belong to the step's backward pass, so its gradient is taken before them.
        is_free = not (value.is_leaf or value._backward_hooks or edge_of(value) in self._taken)
        if not is_free and replacement is value:
            replacement = value[...]
        self._mark(gradient_name(row.name), row.columns, row, value if is_free else replacement)
        self._taken.add(edge_of(replacement))
        return replacement

    def of_argument(self, name: str, columns: Mapping[str, Any], value: Any) -> Any:
        """Return what a module takes in place of `value`."""
        if self._is_cut_off(name, value):
            value = self._attached(value)
        if not is_tracked(value):
            return value
        alias = value[...]
        self._mark(name, columns, None, alias)
        return alias

    def begin(self, results: Sequence[Any]) -> tuple[list[Any], list[Edge]]:
        """Return the further roots of the backward pass, and the edges that it reaches, in order."""
        self._marks = {edge: mark for edge, mark in self._marks.items() if _is_intact(mark)}
        anchors = [mark.anchor for mark in self._marks.values() if mark.anchor is not None]
        self._above = marks_above(map(edge_of, (*results, *anchors)), self._marks)
        return anchors, list(self._above)

    def record_leaf(self, name: str, leaf: Any, gradient: Any, node: str | None) -> None:
        """Record the gradient of a parameter or an argument. `leaf` is None if it has no place in the run."""
        above = self._above.get(edge_of(leaf), ()) if leaf is not None else ()
        row = self._record(name, gradient, {"node": node}, None, above)
        if leaf is None:
            row.columns["inputs"] = None

    def _is_cut_off(self, name: str, value: Any) -> bool:
        """Tell whether the other side has this gradient, and this one has lost its way to it."""
        is_plain = type(value) is torch.Tensor and value.is_floating_point() and not value.requires_grad
        if not (is_plain and torch.is_grad_enabled()):
            return False
        self.names.add(name)
        return self._recorder.expects(name)

    def _attached(self, value: Any) -> Any:
        """The steps after a cut can still be judged if a gradient flows through them."""
        self.attached.append(value.clone().requires_grad_())
        return self.attached[-1].clone()

    def _mark(self, name: str, columns: Mapping[str, Any], step: Row | None, tensor: Any) -> None:
        edge = edge_of(tensor)
        anchor = tensor.sum().real if self._recorder.expects(name) else None
        self._marks[edge] = _Mark(
            name, columns, step, tensor if tensor._is_view() else None, tensor._version, anchor
        )
        self._taken.add(edge)
        self.names.add(name)
        self._hooks.append(tensor.register_hook(partial(self._reached, edge)))

    def _reached(self, edge: Edge, gradient: Any) -> Any:
        # A model may take gradients itself, before the backward pass has begun.
        if gradient is None or edge not in self._above or (mark := self._marks.get(edge)) is None:
            return None
        row = self._record(mark.name, gradient, mark.columns, mark.step, self._above[edge])
        return self._recorder.replayed(row, gradient)

    def _record(
        self, name: str, gradient: Any, columns: Mapping[str, Any], step: Row | None, above: Iterable[_Mark]
    ) -> Row:
        kept = {key: columns.get(key) for key in ("step", "op", "node")}
        row = self._recorder.record(name, gradient, kind="grad", **kept)
        assert row is not None
        names = sorted(mark.name for mark in above)
        row.facts[GRADIENT] = Gradient(step.name if step else None, tuple(names))
        # The backward pass of a step reads what its forward pass did, in the same arithmetic.
        consumers = [mark.step.columns for mark in above if mark.step]
        if all(each.get("inputs") is not None for each in consumers):
            row.columns["inputs"] = sorted({*names, *(read for each in consumers for read in each["inputs"])})
        if precisions := [precision_named(each["precision"]) for each in consumers if each.get("precision")]:
            row.columns["precision"] = max(precisions).name
        return row

    def close(self) -> None:
        """A hook and its node hold each other, where the garbage collector cannot see it."""
        while self._hooks:
            self._hooks.pop().remove()
        self._marks.clear()
        self._taken.clear()
        self._above.clear()
        self.attached.clear()


def _is_intact(mark: _Mark) -> bool:
    is_withdrawn = mark.step is not None and mark.step.is_withdrawn
    return not is_withdrawn and (mark.view is None or mark.view._version == mark.version)
