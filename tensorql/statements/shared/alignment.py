"""Under `with align = true`, a statement is rewritten with a view that applies the actual's conventions."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorql.answer.summary import Aligned
from tensorql.core.errors import TensorQLError
from tensorql.core.secrets import without_secrets
from tensorql.core.snapshot import Snapshot
from tensorql.execution.scan.scanner import Scanner
from tensorql.language import ast, values
from tensorql.language.unparse import unparse_source
from tensorql.planner.binder import Binder
from tensorql.planner.options import DIFF_OPTIONS, read_options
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


def name_in_steps(node: ast.Node, binder: Binder) -> str | None:
    """Return what `tensor(…, snapshot=…)` can call a snapshot.

    A view has no such name, nor has a signed URL.
    """
    match node:
        case ast.Name(name):
            return name
        case ast.Literal(str() as path) if not _is_name(path, binder) and without_secrets(path) == path:
            return path
        case ast.Parameter(name):
            return _text_of(node, binder) or f"${name}"
    return None


def spelled_source(node: ast.Node, binder: Binder) -> str:
    """Spell a source as a statement to paste would, with a path or a name in place of a parameter."""
    if isinstance(node, ast.Parameter) and (text := _text_of(node, binder)):
        is_name = isinstance(binder.parameters[node.name], str) and _is_name(text, binder)
        return unparse_source(ast.Name(text) if is_name else ast.Literal(text))
    return node.span.text if node.span and not isinstance(node, ast.View) else unparse_source(node)


def _is_name(text: str, binder: Binder) -> bool:
    return text in binder.lets or text in binder.store


def _text_of(node: ast.Parameter, binder: Binder) -> str | None:
    given = values.parameter_value(node, binder.parameters)
    text = os.fsdecode(given) if isinstance(given, str | os.PathLike) else None
    return str(text) if text and without_secrets(text) == text else None
