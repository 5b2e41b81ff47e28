"""`excess` and `born` in a `diff` need further rows, and get their values here."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tensorql.aggregations.registry import TRACED_METRICS
from tensorql.execution.aggregate import AggregateOutput
from tensorql.execution.operators import Runtime
from tensorql.language import ast
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalAggregate
from tensorql.statements.shared.summary import origins_of
from tensorql.trace.lineage import replayed_rows

if TYPE_CHECKING:
    from tensorql.trace.origins import Origins


def wants_origins(clauses: ast.Clauses, comparison: Comparison) -> bool:
    """`select *` has both metrics, but without execution order there is nothing to work out."""
    if comparison.join.ref.catalog.ordered and any(item.expression is None for item in clauses.select):
        return True
    return any(
        isinstance(node, ast.Name) and node.name.lower() in TRACED_METRICS for node in ast.walk(clauses)
    )


def earlier_rows(scan: LogicalAggregate, warnings: list[str]) -> Comparison | None:
    """Return the rows that come before a selected one, and are not selected themselves."""
    comparison = scan.comparison
    if not comparison.join.ref.catalog.ordered:
        warnings.append("the reference records no execution order, so excess and born are unknown")
        return None
    before = np.flatnonzero(comparison.comparable[: comparison.rows.max(initial=0)])
    if not len(rows := np.setdiff1d(before, comparison.rows)):
        return None
    return Comparison.bind(comparison.join, ast.Clauses(), comparison.options, []).only(rows)


def trace(
    scan: LogicalAggregate, output: AggregateOutput, earlier: Comparison | None, runtime: Runtime
) -> Origins | None:
    """Find the origins, and give the scan's results their `excess` and `born`."""
    comparison = scan.comparison
    scans = [(output.scanned, output.results)]
    if not comparison.join.ref.catalog.ordered:
        return None
    if earlier:
        differences = [comparison.options.differences]
        results = runtime.scanner.aggregate(earlier, differences)
        if scan.against:
            results.baseline = runtime.scanner.aggregate(
                earlier.against(scan.against.snapshot, []), differences
            )
        scans.append((earlier, results))
    if scan.baseline and replayed_rows(scan.baseline.join).any() != replayed_rows(comparison.join).any():
        unlike = "only one of the actual and the known-good run was replayed"
        runtime.answer.warnings.append(f"{unlike}, so rounding is estimated from the types")
        scans = [(part, replace(results, baseline=None)) for part, results in scans]
    if origins := origins_of(comparison, scans):
        rows = output.scanned.result_rows
        output.results.traced = {"excess": origins.excess[rows], "born": origins.born[rows]}
    return origins
