"""`worst`: the elements with the largest error."""

from __future__ import annotations

from tensorql.aggregations.batch import exact_value
from tensorql.aggregations.histogram import TopK
from tensorql.core.answer import Answer
from tensorql.core.boxes import unravel
from tensorql.core.dtypes import DTYPES
from tensorql.core.errors import TensorQLError
from tensorql.expr.vector import Kind
from tensorql.language.ast import Statement
from tensorql.planner.binder import Context
from tensorql.planner.clauses import TABLE_CLAUSES, TablePresentation
from tensorql.planner.options import DIFF_OPTIONS
from tensorql.statements import measuring
from tensorql.statements.prepared import Prepared, accept_only

MAX_ELEMENTS = 100_000
_DEFAULT_ELEMENTS = 10


def prepare(statement: Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", "with", "allow", "group by", *TABLE_CLAUSES))
    comparison = measuring.bind_comparison(statement, context, DIFF_OPTIONS)
    join = comparison.join
    kinds: dict[str, Kind] = {"name": "text", **dict.fromkeys(join.coordinates, "number"), "index": "list"}
    kinds |= dict.fromkeys(("ref_value", "act_value", "abs_err"), "number")
    presentation = TablePresentation.bind(statement.clauses, kinds)
    count = _DEFAULT_ELEMENTS if presentation.limit is None else presentation.limit
    if count > MAX_ELEMENTS:
        raise TensorQLError(
            f"worst lists at most {MAX_ELEMENTS:,} elements", statement.clauses.written["limit"]
        )
    worst = TopK(max(1, count))
    aggregations = [comparison.options.differences, worst]

    def run() -> Answer:
        measured = measuring.measured(context.scanner, comparison, aggregations)
        found = measured.source(worst)
        found, facts, elements = found.take(worst.ranking(found)[:count]), measured.facts, []
        for at, (unmatched, error, position, *parts) in zip(found.ids.tolist(), found.data.tolist()):
            row = comparison.rows[at]
            ref, act = (
                exact_value(parts[0], parts[1], DTYPES[facts.ref_dtype[at]]),
                exact_value(parts[2], parts[3], DTYPES[facts.act_dtype[at]]),
            )
            pins = [None if column[row] < 0 else int(column[row]) for column in join.coordinates.values()]
            index = unravel(int(position), facts.shape[at])
            elements.append(
                (join.catalog.name[row], *pins, index, ref, act, abs(act - ref) if unmatched else error)
            )
        table = {name: [element[at] for element in elements] for at, name in enumerate(kinds)}
        summary = {"selected": len(comparison.selected), "complete": True}
        warnings = measuring.broken_warnings(comparison, comparison, measured)
        return Answer("worst", presentation.apply(table), summary, warnings)

    return Prepared(run, lambda: measuring.price(context.scanner, [(comparison, aggregations)]))
