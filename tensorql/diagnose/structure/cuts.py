"""A cut is a tensor that holds several others. Steps take it apart, or put it together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from tensorql.answer.notes import Part
from tensorql.core.boxes import Shape
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.diagnose.fix.fixes import derive_steps, map_steps, skip_step
from tensorql.diagnose.fix.terms import Named, Term
from tensorql.language.values import quoted
from tensorql.names import rename_rules as rules
from tensorql.names.families import LETTERS
from tensorql.names.patterns import escaped

SLOT = "\ue000"
"""This stands where the name of a stack's slice has its index. No real name holds this character."""


@dataclass(frozen=True)
class Cut:
    whole: str
    shape: Shape
    axis: int
    labels: tuple[str, ...]
    """`labels` names the parts, or a stack's slices as one name with a `SLOT`."""
    sizes: tuple[int, ...] = ()
    """`sizes` has the length of each part along the axis. A stack has none."""
    groups: int = 1

    @property
    def parts(self) -> list[str]:
        if self.sizes:
            return list(self.labels)
        return [self.labels[0].replace(SLOT, str(index)) for index in range(self.shape[self.axis])]

    @property
    def is_unnamed(self) -> bool:
        """Tell whether its slices are not yet tensors of the other side."""
        return self.labels == (unnamed(self.whole),)

    def place_of(self, number: int) -> Part:
        if not self.sizes:
            return Part(self.axis, number)
        edges = [edge // self.groups for edge in accumulate(self.sizes, initial=0)]
        return Part(self.axis, edges[number], edges[number + 1], self.groups)


def unnamed(whole: str) -> str:
    return f"{whole}.{SLOT}"


def cutting_steps(cuts: Sequence[Cut], names: Sequence[str]) -> list[str]:
    by_whole = {cut.whole: cut for cut in cuts}
    steps = []
    changes = {cut.whole: (replace(cut, whole="", labels=(), shape=()), cut.labels) for cut in cuts}
    for pattern, templates, whole in rules.generalised(changes, names):
        cut = by_whole[whole]
        if not cut.sizes:
            steps.append(f"unstack {quoted(pattern)} to {_slices(templates[0])} axis {cut.axis}")
            continue
        sizes = f" sizes {list(cut.sizes)}" if len(set(cut.sizes)) > 1 else ""
        groups = f" groups {cut.groups}" if cut.groups > 1 else ""
        parts = ", ".join(map(quoted, templates))
        steps.append(f"split {quoted(pattern)} into {parts}{sizes}{groups} axis {cut.axis}")
    return steps


def _slices(template: str) -> str:
    letter = next(letter for letter in f"{LETTERS}z" if f"{{{letter}}}" not in template)
    return quoted(template.replace(escaped(SLOT), f"{{{letter}}}"))


def joining_steps(cuts: Sequence[Cut], names: list[str], tensor: Callable[[str], Tensor]) -> list[str]:
    """These undo `cutting_steps`. `names` has the parts."""
    # One step makes stacks of one length only.
    stacks = {cut.whole: ((cut.axis, len(cut.parts)), cut.labels) for cut in cuts if not cut.sizes}
    axes = {cut.whole: cut.axis for cut in cuts}
    steps = [
        f"stack {_slices(template)} to {quoted(pattern)} axis {axes[whole]}"
        for pattern, (template,), whole in rules.generalised(stacks, list(stacks))
    ]
    fused = [cut for cut in cuts if cut.sizes]
    terms = {cut.whole: _joined(cut, [Named(part, tensor(part)) for part in cut.parts]) for cut in fused}
    reused = {cut.whole for cut in fused if cut.whole in cut.parts}
    steps += map_steps({whole: terms.pop(whole) for whole in sorted(reused)}, names)
    steps += derive_steps(terms, names)
    used = [part for cut in fused for part in cut.parts if part not in reused]
    return [*steps, *skip_step(used, [*names, *terms])]


def _joined(cut: Cut, parts: Sequence[Named]) -> Term:
    inputs: Sequence[Term | Named] = parts
    before = cut.shape[: cut.axis]
    after = cut.shape[cut.axis + 1 :]
    if cut.groups > 1:
        inputs = [Term(f"reshape({{0}}, {[*before, cut.groups, -1, *after]})", (part,)) for part in parts]
    slots = ", ".join(f"{{{at}}}" for at in range(len(parts)))
    term = Term(f"concat({slots}, axis={cut.axis + (cut.groups > 1)})", tuple(inputs))
    return Term(f"reshape({{0}}, {[*before, -1, *after]})", (term,)) if cut.groups > 1 else term
