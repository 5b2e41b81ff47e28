"""Under `with align = true`, a statement is rewritten with a view that applies the actual's conventions."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tensorql.answer.summary import Aligned
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.execution.scan.scanner import Scanner
from tensorql.language import ast, values
from tensorql.planner.binder import Binder
from tensorql.planner.options import DIFF_OPTIONS, read_options
from tensorql.statements.shared.standalone import name_in_steps
from tensorql.targets.conversion import unknown_architecture

if TYPE_CHECKING:
    from tensorql.diagnose.fix.align import Alignment

_WITHHELD = (
    "a gate does not align a swap of names, or an order that keeps the shape, "
    "since that could be undoing a bug; if it is meant, use this view in place of align"
)


def aligned(statement: ast.Statement, binder: Binder) -> ast.Statement:
    """Return the statement without the option."""
    written = statement.clauses.options
    asked = [option for option in written if option.key == "align"]
    if not asked:
        # `why` looks for conventions unasked. A gate must not, since another shape fails it.
        if statement.verb == "why" and len(statement.snapshots) == 2 and not binder.may_be_gated:
            _align_by_token(statement, binder)
        return statement
    if len(asked) > 1:
        raise TensorQLError("the option 'align' is given twice", asked[1].span)
    rest = tuple(option for option in written if option.key != "align")
    statement = replace(statement, clauses=replace(statement.clauses, options=rest))
    if not values.boolean(asked[0].value, "align"):
        return statement
    if len(statement.snapshots) != 2:
        raise TensorQLError(
            "align needs two snapshots", asked[0].span, ["as in: diff ref act with align = true"]
        )
    if _align_by_token(statement, binder):
        return statement
    ref, act = statement.snapshots
    found = _alignment(ref, act, rest, binder)
    steps = found.safe_steps if binder.may_be_gated else found.steps
    against = statement.against and _viewed(
        statement.against, _alignment(ref, statement.against, rest, binder).steps
    )
    withheld = _text(found.steps) if steps != found.steps else None
    binder.summary.aligned = Aligned(_text(steps), _text(found.reference_steps), withheld)
    if withheld:
        binder.warnings.append(f"{_WITHHELD}: {withheld}")
    return replace(
        statement, snapshots=(_viewed(ref, found.reference_steps), _viewed(act, steps)), against=against
    )


def _align_by_token(statement: ast.Statement, binder: Binder) -> bool:
    from tensorql.statements.shared.token_alignment import align_by_token

    return align_by_token(statement, binder)


def _alignment(ref: ast.Node, act: ast.Node, written: tuple[ast.Option, ...], binder: Binder) -> Alignment:
    from tensorql.diagnose.fix.align import alignment
    from tensorql.diagnose.pipeline import Context

    options = read_options(tuple(option for option in written if option.key in DIFF_OPTIONS), DIFF_OPTIONS)
    scanner = binder.scanner()
    assert isinstance(scanner, Scanner)
    ref_snapshot = binder.snapshot(ref).snapshot
    act_snapshot = binder.snapshot(act).snapshot
    warn_of_unknown_architecture(ref_snapshot, act_snapshot, binder)
    return alignment(ref_snapshot, act_snapshot, scanner, options, Context(name_in_steps(ref, binder)))


def _text(steps: list[str]) -> str | None:
    return " | ".join(steps) or None


def _viewed(node: ast.Node, steps: list[str]) -> ast.Node:
    from tensorql.diagnose.fix.terms import parsed_steps

    return ast.View(node, parsed_steps(" | ".join(steps)), span=node.span) if steps else node


def warn_of_unknown_architecture(ref: Snapshot, act: Snapshot, binder: Binder) -> None:
    if name := unknown_architecture(ref, act):
        binder.warnings.append(
            f"GGUF's rules for '{name}' are not known, so its settings and roles are not checked"
        )
