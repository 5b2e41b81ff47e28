"""`align` finds the steps that give one snapshot the names and layouts of another."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tensorql.core.snapshot import Snapshot
from tensorql.diagnose.evidence.verifier import Verifier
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
    comparison = Comparison.bind(pair(ref, act), Clauses(), options, [])
    verifier = Verifier(
        comparison, partial(scanner.aggregate, n_elements=int(ref.catalog.numel.sum())), scanner
    )
    with np.errstate(all="ignore"):
        outcomes = dict(zip(comparison.rows.tolist(), verifier.outcomes(comparison.rows)))
        if all(outcome.matches for outcome in outcomes.values()):
            return Alignment()
        pairing = pair_up(verifier, outcomes, context)
        views = Views(pairing, verifier)
        return Alignment(views.alignment(), views.safe_alignment(), pairing.structure.reference_steps)
