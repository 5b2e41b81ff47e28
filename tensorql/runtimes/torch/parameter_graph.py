"""A capture has the gradients of parameters alone. Each bears witness to the gradient at its module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tensorql.capture.names import ROOT, gradient_name, parts_of
from tensorql.runtimes.torch.autograd_graph import Edge, edge_of, is_tracked, marks_above
from tensorql.runtimes.torch.paths import plain_path
from tensorql.trace.precision import EXACT, Precision


class ParameterGraph:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._calls: list[tuple[Edge, list[Any]]] = []
        self._order: dict[str, int] = {}
        self._above: dict[str, set[str]] = {}
        self.precision: Precision = EXACT
        """`precision` is the coarsest arithmetic of the forward pass, on which every gradient rests."""

    def entered(self, path: str) -> None:
        self._order.setdefault(plain_path(path), len(self._order))

    def returned(self, module: Any, output: Any, precision: Precision) -> None:
        self.precision = max(self.precision, precision)
        own = [parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad]
        first = next((part for _, part in parts_of(output) if is_tracked(part)), None)
        if own and first is not None and not any(map(_has_parameters, module.children())):
            self._calls.append((edge_of(first), own))

    def settle(self, output: Any) -> None:
        """The outermost module has returned this."""
        calls, self._calls = self._calls, []
        parameters = dict(self._model.named_parameters())
        names = {id(parameter): plain_path(name) for name, parameter in parameters.items()}
        # The gradient of a shared parameter is a sum from several places, and shows none of them.
        n_uses = Counter(id(parameter) for _, own in calls for parameter in own)
        witnesses = {
            edge: tuple(names[id(each)] for each in own)
            for edge, own in calls
            if all(n_uses[id(each)] == 1 and id(each) in names for each in own)
        }
        above = marks_above((edge_of(part) for _, part in parts_of(output) if is_tracked(part)), witnesses)
        edges = {names[id(each)]: edge_of(each) for each in parameters.values() if is_tracked(each)}
        edges |= {name: edge for edge, own in witnesses.items() for name in own}
        for name, edge in edges.items():
            if edge in above:
                self._above[name] = {other for own in above[edge] for other in own}

    def inputs(self, parameter: str) -> list[str] | None:
        """Name the nearest gradients on the way from the loss to this parameter's, if that is known."""
        above = self._above.get(parameter)
        return None if above is None else sorted(map(gradient_name, above))

    def in_backward_order(self, parameters: Iterable[str]) -> list[str]:
        return sorted(parameters, key=self._place, reverse=True)

    def _place(self, path: str) -> int:
        """A module that is never called stands where its parent does."""
        while path and path not in self._order:
            path = path.rpartition(".")[0]
        return self._order.get(path or ROOT, 0)


def _has_parameters(module: Any) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
