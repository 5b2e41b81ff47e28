"""Under `with align = true`, a statement is rewritten with a view that applies the actual's conventions."""

from __future__ import annotations

import os
from dataclasses import replace

from tensorql.answer.summary import Aligned
from tensorql.core.errors import TensorQLError
from tensorql.core.secrets import without_secrets
from tensorql.execution.scan.scanner import Scanner
from tensorql.language import ast, values
from tensorql.language.unparse import unparse_source
from tensorql.planner.binder import Binder
from tensorql.planner.options import DIFF_OPTIONS, read_options


def aligned(statement: ast.Statement, binder: Binder) -> ast.Statement:
    """Return the statement without the option."""
    written = statement.clauses.options
    asked = [option for option in written if option.key == "align"]
    if not asked:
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
    ref, act = statement.snapshots
    act, view = _aligned(ref, act, rest, binder)
    against = _aligned(ref, statement.against, rest, binder)[0] if statement.against else None
    binder.summary.aligned = Aligned(view)
    return replace(statement, snapshots=(ref, act), against=against)


def _aligned(
    ref: ast.Node, act: ast.Node, written: tuple[ast.Option, ...], binder: Binder
) -> tuple[ast.Node, str | None]:
    from tensorql.diagnose.fix.align import alignment
    from tensorql.diagnose.fix.terms import parsed_steps
    from tensorql.diagnose.pipeline import Context

    options = read_options(tuple(option for option in written if option.key in DIFF_OPTIONS), DIFF_OPTIONS)
    scanner = binder.scanner()
    assert isinstance(scanner, Scanner)
    ref_snapshot = binder.snapshot(ref).snapshot
    act_snapshot = binder.snapshot(act).snapshot
    steps = alignment(ref_snapshot, act_snapshot, scanner, options, Context(name_in_steps(ref, binder)))
    view = " | ".join(steps)
    return (ast.View(act, parsed_steps(view), span=act.span), view) if steps else (act, None)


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
