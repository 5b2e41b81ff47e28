"""A statement that is bound and planned, but has not run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tensorql.core.answer import Answer
from tensorql.core.errors import TensorQLError
from tensorql.language.ast import Statement


@dataclass(frozen=True)
class CostEstimate:
    """What `explain` prints. Working it out reads no values."""

    steps: Sequence[str] = ()
    tasks: int = 0
    bytes_to_read: int = 0
    bytes_skipped: int = 0
    task_memory: int = 0


@dataclass(frozen=True)
class Prepared:
    run: Callable[[], Answer]
    """The session adds the statement's text, `label`, `into`, `seconds` and the snapshots' warnings."""
    price: Callable[[], CostEstimate] = CostEstimate
    has_effect: bool = False
    announce: Callable[[], None] | None = None
    """Tells the scan cache what this statement will need, so that an earlier one can gather it too."""


def accept_only(statement: Statement, clauses: Collection[str]) -> None:
    """Refuse the clauses, named by their keywords, that mean nothing to this statement."""
    for keywords, span in statement.clauses.written.items():
        if keywords not in clauses:
            hint = f"it takes {', '.join(clauses)}"
            raise TensorQLError(f"'{statement.verb}' does not take '{keywords}'", span, [hint])
