"""The steps that give one snapshot the names and layouts of another."""

from __future__ import annotations

from functools import partial

import numpy as np

from tensorql.core.snapshot import Snapshot
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.findings import Findings
from tensorql.diagnose.pipeline import Context, Pipeline
from tensorql.execution.scan.scanner import Scanner
from tensorql.language.ast import Clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import Options
from tensorql.relational.join import pair


def alignment(
    ref: Snapshot,
    act: Snapshot,
    scanner: Scanner,
    options: Options | None = None,
    context: Context | None = None,
) -> list[str]:
    """Steps for `act` that apply its conventions: names, layout, fusion and dequantisation.

    They change no value, and mend no tensor that breaks its pattern. `terms.viewed` applies them.
    """
    options = options or Options()
    comparison = Comparison.bind(pair(ref, act), Clauses(), options, [])
    measure = partial(scanner.aggregate, n_elements=int(ref.catalog.numel.sum()))
    verifier = Verifier(comparison, measure, scanner, (options.differences, options.differences.details))
    with np.errstate(all="ignore"):
        outcomes = dict(zip(comparison.rows.tolist(), verifier.outcomes(comparison.rows)))
        if all(outcome.matches for outcome in outcomes.values()):
            return []
        return Findings(Pipeline(verifier, outcomes, context or Context())).alignment()
