"""A repair is a step that may undo a difference, and a hypothesis is a chain of them."""

from __future__ import annotations

from itertools import takewhile

from tensorql.answer.notes import Note
from tensorql.core.records import dataclass
from tensorql.diagnose.fix.terms import Named, Term, X

KEEP_THE_SHAPE = frozenset({"rotary", "permuted_rows", "flipped"})
MOVES_VALUES = ("transposed", "permuted_axes", "reshaped", "layout", *sorted(KEEP_THE_SHAPE))


@dataclass(frozen=True)
class Repair:
    cause: str
    template: str
    """`template` is a tensor expression with `{x}` for its input, and `{1}`, `{2}` for its operands."""
    note: Note
    cost: float = 0.0
    """`cost` is the bits that its constants take. A repair that follows from the shapes has none."""
    on_reference: bool = False
    """Such a repair can only be made on the reference's side, which proves a cause but gives no fix."""
    operands: tuple[Term | Named, ...] = ()


@dataclass(frozen=True)
class Hypothesis:
    repairs: tuple[Repair, ...] = ()
    rounding: float = 0.0
    """`rounding` is the `rel_l2` that the rounding of the stored values can account for."""
    scale: float = 1.0
    """The repairs divide the actual, and its noise with it, by `scale`."""

    def expression(self, on_reference: bool = False) -> Term:
        return composed(*(repair for repair in self.repairs if repair.on_reference == on_reference))

    @property
    def fixes(self) -> bool:
        return not any(repair.on_reference for repair in self.repairs)

    @property
    def is_fitted(self) -> bool:
        return any(repair.cost for repair in self.repairs)

    @property
    def layout(self) -> tuple[Repair, ...]:
        """Return the leading repairs that only move values."""
        return tuple(
            takewhile(lambda repair: repair.cause in MOVES_VALUES and not repair.operands, self.repairs)
        )

    @property
    def causes(self) -> tuple[str, ...]:
        """Rounding counts only where it is all there is."""
        named = tuple(dict.fromkeys(repair.cause for repair in self.repairs))
        return tuple(cause for cause in named if cause != "rounded") or named

    @property
    def complexity(self) -> tuple[bool, int, float]:
        """This sorts the simplest first, and one that gives a fix before any that does not."""
        return not self.fixes, len(self.causes), sum(repair.cost for repair in self.repairs)


def composed(*repairs: Repair) -> Term:
    term = X
    for repair in repairs:
        term = Term(repair.template.replace("{x}", "{0}"), (term, *repair.operands))
    return term
