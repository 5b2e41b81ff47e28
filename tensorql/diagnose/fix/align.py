"""`align` finds the steps that give one snapshot the names and layouts of another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from functools import partial

import numpy as np

from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.fix.views import Views
from tensorql.diagnose.pipeline import Context, pair_up
from tensorql.execution.scan.scanner import Scanner
from tensorql.language.ast import Clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import Options
from tensorql.relational.join import pair


@dataclass(frozen=True)
class Alignment:
    """The steps mend no tensor that breaks its pattern, and change only values that a target changes."""

    steps: list[str] = field(default_factory=list)
    safe_steps: list[str] = field(default_factory=list)
    """`safe_steps` leaves out those that could be undoing a bug."""
    reference_steps: list[str] = field(default_factory=list)


def alignment(
    ref: Snapshot, act: Snapshot, scanner: Scanner, options: Options, context: Context
) -> Alignment:
    verifier, outcomes = compared(ref, act, scanner, options)
    if all(outcome.matches for outcome in outcomes.values()):
        return Alignment()
    with np.errstate(all="ignore"):
        pairing = pair_up(verifier, outcomes, context)
        views = Views(pairing, verifier)
        return Alignment(views.alignment(), views.safe_alignment(), pairing.structure.reference_steps)


def counterparts(ref: Snapshot, act: Snapshot, scanner: Scanner) -> dict[str, tuple[Tensor, Sequence[str]]]:
    """For the reference's names, return what `alignment` makes of the actual, and from what."""
    verifier, outcomes = compared(ref, act, scanner, Options(), with_rows=True)
    with np.errstate(all="ignore"):
        pairing = pair_up(verifier, outcomes, Context())
    if folded := list(pairing.structure.folded):
        raise TensorQLError(
            f"batch norms are folded into {some_of(folded)}, so the tensors do not pair one to one"
        )
    paired = pairing.verifier
    found: dict[str, tuple[Tensor, Sequence[str]]] = {}
    for row, (link, term) in Views(pairing, verifier).layouts().items():
        name = paired.name("act", link.act)
        making = pairing.structure.made.get(name)
        tensor = term.applied(paired.tensor("act", link.act))
        found[paired.name("ref", row)] = tensor, making.sources if making else [name]
    return found


def compared(
    ref: Snapshot, act: Snapshot, scanner: Scanner, options: Options, with_rows: bool = False
) -> tuple[Verifier, dict[int, Outcome]]:
    """Compare two snapshots as they stand, which is where pairing starts."""
    comparison = Comparison.bind(pair(ref, act), Clauses(), options, [])
    verifier = Verifier(
        comparison, partial(scanner.aggregate, n_elements=int(ref.catalog.numel.sum())), scanner
    )
    with np.errstate(all="ignore"):
        return verifier, dict(
            zip(comparison.rows.tolist(), verifier.outcomes(comparison.rows, with_rows=with_rows))
        )
