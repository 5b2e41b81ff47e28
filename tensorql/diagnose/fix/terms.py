"""Tensor expressions are trees, whose leaves are the tensor in hand and other tensors by name."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import lru_cache
from itertools import accumulate

from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.language import ast
from tensorql.language.parser import parse
from tensorql.language.values import quoted
from tensorql.names.patterns import escaped
from tensorql.views.steps import expressions
from tensorql.views.steps.apply import apply_steps
from tensorql.views.steps.functions import Reference

_LONGEST_CACHED_TEXT = 500


@dataclass(frozen=True)
class Named:
    """A `Named` is `tensor(…)`, with the tensor that it stands for."""

    name: str
    tensor: Tensor = field(compare=False)
    snapshot: str | None = None

    def text(self, templates: Mapping[str, str] | None = None) -> str:
        name = templates[self.name] if templates else escaped(self.name)
        return f"tensor({quoted(name)}{f', snapshot={quoted(self.snapshot)}' if self.snapshot else ''})"

    def leaves(self) -> Iterator[Named]:
        yield self


@dataclass(frozen=True)
class Term:
    """A `Term` is one operation. Its template has `{0}`, `{1}` for its inputs."""

    template: str
    inputs: tuple[Term | Named, ...] = ()

    def text(self, templates: Mapping[str, str] | None = None) -> str:
        """`templates` has what to write for each name, in a step that serves a whole pattern."""
        texts = [part.text(templates) for part in self.inputs]
        for at, part in enumerate(self.inputs):
            is_argument = re.search(rf"(^|[(,] ?)\{{{at}\}}($|[,)])", self.template)
            if (
                isinstance(part, Term)
                and _is_arithmetic(part.template)
                and not (is_argument and self.template.count(f"{{{at}}}") == 1)
            ):
                texts[at] = f"({texts[at]})"
        return self.template.format(*texts)

    def leaves(self) -> Iterator[Named]:
        return (leaf for part in self.inputs for leaf in part.leaves())

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(leaf.name for leaf in self.leaves()))

    @property
    def form(self) -> str:
        """This is equal for terms that differ only in which tensors they name."""
        return self.text({name: str(at) for at, name in enumerate(self.names)})

    def applied(self, x: Tensor) -> Tensor:
        """It is built from the very text that the user gets, so that what is verified is what is pasted."""
        if self == X:
            return x
        text = self.text()
        bound = _bound(text) if len(text) <= _LONGEST_CACHED_TEXT else _bound.__wrapped__(text)
        named = {Reference(escaped(leaf.name), leaf.snapshot): leaf.tensor for leaf in self.leaves()}
        return expressions.build(bound, {expressions.SUBJECT: x, **named})


X = Term("x")


@lru_cache(maxsize=4096)
def _is_arithmetic(template: str) -> bool:
    """Tell whether it has an operator outside all brackets."""
    depths = accumulate((character in "([") - (character in ")]") for character in template)
    return any(character in "+-*/" and not depth for character, depth in zip(template, depths))


@lru_cache(maxsize=4096)
def _bound(text: str) -> expressions.Expression:
    return expressions.bind(parsed_steps(f"map '' to {text}")[0].arguments[1])


def parsed_steps(text: str) -> tuple[ast.Step, ...]:
    view = parse(f"let v = s | {text}")[0].snapshots[0]
    assert isinstance(view, ast.View)
    return view.steps


def viewed(snapshot: Snapshot, steps: Sequence[str], ref: Snapshot) -> Snapshot:
    """The steps may name no other snapshot than the reference."""
    return apply_steps(snapshot, parsed_steps(" | ".join(steps)), lambda _: ref) if steps else snapshot
