"""torch's autograd graph says which gradients flow into which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

Edge = tuple[Any, int]
"""An edge is a node of the graph, and which of its outputs a tensor is."""
T = TypeVar("T", bound=Hashable)


def is_tracked(value: Any) -> bool:
    """Tell whether a gradient can flow into a value from here."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return bool(is_plain and value.requires_grad and torch.is_grad_enabled() and not value.is_nested)


def edge_of(tensor: Any) -> Edge:
    if tensor.grad_fn is None:
        return torch.autograd.graph.get_gradient_edge(tensor).node, 0
    return tensor.grad_fn, tensor.output_nr


def nodes_from(roots: Iterable[Edge]) -> Iterator[Any]:
    """Yield each node after all those that hand it a gradient, and otherwise the latest first."""
    starts = list(dict.fromkeys(node for node, _ in roots))
    n_waiting: Counter[Any] = Counter(starts)
    pending = list(starts)
    while pending:
        for node in _next_nodes(pending.pop()):
            if node not in n_waiting:
                pending.append(node)
            n_waiting[node] += 1
    reached = starts[::-1]
    while reached:
        node = reached.pop()
        n_waiting[node] -= 1
        if not n_waiting[node]:
            yield node
            # A parameter is done as soon as its step is, so it comes before the steps further down.
            reached += sorted(_next_nodes(node), key=lambda each: each._sequence_nr())


def _next_nodes(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def marks_above(roots: Iterable[Edge], marks: Mapping[Edge, T]) -> dict[Edge, frozenset[T]]:
    """For each edge that the roots reach, in backward order, return the nearest marks that flow into it."""
    slots: dict[Any, dict[int, frozenset[T]]] = {}
    starts = list(roots)
    for node, slot in starts:
        slots.setdefault(node, {})[slot] = frozenset()
    found: dict[Edge, frozenset[T]] = {}
    for node in nodes_from(starts):
        own = {(node, slot): above for slot, above in slots.pop(node).items()}
        found |= own
        passed_on = frozenset[T]().union(*([marks[edge]] if edge in marks else own[edge] for edge in own))
        for following, slot in node.next_functions:
            if following is not None:
                of_node = slots.setdefault(following, {})
                of_node[slot] = of_node.get(slot, frozenset()) | passed_on
    return found
