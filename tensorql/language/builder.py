"""Turn lark's parse tree into syntax nodes."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from lark import Token, Tree

from tensorql.core.errors import Span, TensorQLError
from tensorql.language import ast
from tensorql.language.grammar import LIST_ITEM
from tensorql.language.lists import folded, with_lists

MAX_DEPTH = 100
_MAX_DIGITS = 400
_OPERATORS = {"==": "=", "<>": "!="}
_STEPS = (
    "rename", "rename_by_node", "keep", "skip", "map", "derive", "gather", "unstack", "stack", "sort",
    "sort_like", "dequantize", "merge",
)  # fmt: skip
_SINGLE_CLAUSES = ("where", "expect", "label", "having", "limit", "into")
_LIST_CLAUSES = ("options", "allow", "per_axis", "group_by", "order_by", "select")


def build(tree: Tree[Token], script: str, origin: str | None, depth: int = 0) -> Any:
    span = Span(script, getattr(tree.meta, "start_pos", 0), getattr(tree.meta, "end_pos", 0), origin)
    if depth > MAX_DEPTH:
        raise TensorQLError(f"this is nested more than {MAX_DEPTH} levels deep, which is the limit", span)
    if (chain := _chain(tree)) is not None:
        operator, links = chain
        operands = [build(link, script, origin, depth + len(links).bit_length()) for link in links]
        return _balanced(operator, with_lists(operator, operands))
    parts = [
        build(part, script, origin, depth + 1) if isinstance(part, Tree) else part for part in tree.children
    ]
    built = _node(str(tree.data), parts, span)
    return replace(built, span=span) if isinstance(built, ast.Node) else built


def _chain(tree: Tree[Token]) -> tuple[str, list[Tree[Token]]] | None:
    """Return the operands of `a or b or c`. Generated conditions can be long without being deep."""
    operator = str(tree.children[1]).lower() if tree.data == "binary" else None
    if operator not in ("and", "or"):
        return None
    operands: list[Any] = []
    link: Any = tree
    while link.data == "binary" and str(link.children[1]).lower() == operator:
        operands.append(link.children[2])
        link = link.children[0]
    return operator, [link, *reversed(operands)]


def _balanced(operator: str, operands: list[Any]) -> Any:
    if len(operands) == 1:
        return operands[0]
    middle = (len(operands) + 1) // 2
    left = _balanced(operator, operands[:middle])
    right = _balanced(operator, operands[middle:])
    return ast.Binary(operator, left, right, span=replace(left.span, end=right.span.end))


def _node(rule: str, parts: list[Any], span: Span) -> Any:
    if rule in _STEPS:
        return ast.Step(rule, tuple(part for part in parts if not isinstance(part, Token)))
    if rule in _SINGLE_CLAUSES or rule in _LIST_CLAUSES:
        return rule, parts[0] if rule in _SINGLE_CLAUSES else tuple(parts), span
    operands = [part for part in parts if not isinstance(part, Token)]
    words = [part.lower() for part in parts if isinstance(part, Token)]
    match rule:
        case "script":
            return parts
        case "query":
            snapshots = tuple(part for part in operands[:-1] if isinstance(part, ast.Node))
            extras = {
                key: value for part in operands if isinstance(part, dict) for key, value in part.items()
            }
            return ast.Statement(words[0], snapshots, clauses=operands[-1], **extras)
        case "from" | "from_verb":
            return _from(rule, parts)
        case "plot":
            return replace(parts[0], plot=True)
        case "list_alias":
            if not parts:
                return ast.Statement("show", target=ast.Name("snapshots", span=span))
            return ast.Statement("list", (parts[0],), clauses=parts[1])
        case "let_rows":
            return ast.Statement("let", target=parts[0], source=parts[1])
        case "against" | "across":
            return {rule: parts[0]}
        case "peeked":
            return {"target": parts[0], "subscripts": parts[1] if len(parts) > 1 else ()}
        case "watched":
            return {"watchpoints": tuple(parts)}
        case "watchpoint":
            return ast.WatchpointCall(parts[0], tuple(parts[1:]))
        case "ingest" | "export":
            return ast.Statement(rule, (operands[0],), operands[1], operands[2], replace=bool(words))
        case "let":
            return ast.Statement(rule, (parts[1],), parts[0])
        case "set":
            return ast.Statement(rule, target=parts[0], value=parts[1])
        case "show" | "drop" | "verify" | "vacuum":
            return ast.Statement(rule, target=parts[0] if parts else None)
        case "explain":
            return ast.Explain(rule, explained=operands[0], analyze=bool(words))
        case "pinned":
            return ast.Pinned(parts[0], tuple(parts[1:]))
        case "picked":
            return ast.View(parts[0], (ast.Step("pick", (parts[1],), span=parts[1].span),))
        case "split":
            return _split(parts)
        case "runs":
            return ast.Runs(tuple(parts))
        case "view":
            return ast.View(parts[0], tuple(parts[1:]))
        case "clauses":
            return build_clauses(parts)
        case "option" | "split_option":
            return ast.Option(parts[0].name.lower(), parts[1])
        case "allowance":
            return ast.Allowance(operands[0], operands[1] if words else None)
        case "ordering":
            return ast.Ordering(parts[0], words == ["desc"])
        case "selection":
            aliases = [part.name if isinstance(part, ast.Name) else part.value for part in operands[1:]]
            return ast.Selection(operands[0] if operands else None, aliases[0] if aliases else None)
    return _expression(rule, parts, operands, words, span)


def _from(rule: str, parts: list[Any]) -> ast.Statement:
    leading = parts.pop(0) if isinstance(parts[0], tuple) else None
    statement = parts[0] if rule == "from_verb" else ast.Statement("from", source=parts[0], clauses=parts[1])
    if leading is None:
        return statement
    _, selections, span = leading
    clauses = statement.clauses
    if "select" in clauses.written:
        hints = ["join the two with commas"]
        raise TensorQLError("a statement takes 'select' only once", clauses.written["select"], hints)
    written = {"select": span, **clauses.written}
    return replace(statement, clauses=replace(clauses, select=selections, written=written))


def _split(parts: list[Any]) -> ast.Step:
    pattern, *templates, axis = (part for part in parts if not isinstance(part, ast.Option))
    given: dict[str, ast.Node] = {}
    for option in (part for part in parts if isinstance(part, ast.Option)):
        if option.key not in ("sizes", "groups") or option.key in given:
            hint = "before its axis, split takes sizes [a, b, …] and groups N, once each"
            raise TensorQLError(f"unexpected '{option.key}'", option.span, [hint])
        given[option.key] = option.value
    sizes, groups = (given.get(key, ast.Literal(None)) for key in ("sizes", "groups"))
    return ast.Step("split", (pattern, ast.ListOf(tuple(templates)), sizes, groups, axis))


def _expression(rule: str, parts: list[Any], operands: list[Any], words: list[str], span: Span) -> Any:
    def negated_if_asked(test: ast.Node) -> ast.Node:
        return ast.Unary("not", replace(test, span=span)) if "not" in words else test

    match rule:
        case "binary":
            return ast.Binary(_OPERATORS.get(words[0], words[0]), *operands)
        case "unary":
            return ast.Unary(words[0], operands[0])
        case "text_test":
            return negated_if_asked(ast.Binary(words[-1], *operands))
        case "membership":
            items = operands[1] if isinstance(operands[1], list) else operands[1:]
            return negated_if_asked(
                ast.Binary("in", operands[0], folded(ast.ListOf(tuple(items), span=span)))
            )
        case "long_list":
            return _list_items(str(parts[0]), span)
        case "in_result":
            return negated_if_asked(
                ast.Binary("in", operands[0], ast.Subquery(operands[1], span=operands[1].span))
            )
        case "between":
            value, low, high = operands
            above = ast.Binary(">=", value, low, span=span)
            below = ast.Binary("<=", value, high, span=span)
            return negated_if_asked(ast.Binary("and", above, below))
        case "is_null":
            return negated_if_asked(ast.Unary("is null", operands[0]))
        case "index":
            return ast.Index(*parts)
        case "subscripts":
            return tuple(parts)
        case "slice":
            bounds: list[Any] = [None, None, None]
            n_colons = 0
            for part in parts:
                if isinstance(part, Token):
                    n_colons += 1
                else:
                    bounds[n_colons] = part
            return ast.Slice(*bounds)
        case "ellipsis":
            return ast.AllAxes()
        case "call":
            return ast.Call(operands[0].name.lower(), tuple(operands[1:]))
        case "list_of":
            return ast.ListOf(tuple(parts))
        case "case":
            otherwise = parts.pop() if len(parts) % 2 else None
            return ast.Case(tuple(parts[::2]), tuple(parts[1::2]), otherwise)
        case "parenthesized":
            return parts[0]
        case "constant":
            return ast.Literal({"true": True, "false": False, "null": None}[parts[0].type.lower()])
    return _leaf(rule, str(parts[0]), span)


def _list_items(text: str, span: Span) -> list[ast.Node]:
    items: list[ast.Node] = []
    for found in re.finditer(LIST_ITEM, text, re.IGNORECASE):
        spelled = found[0].removeprefix("-")
        value = _leaf("number" if spelled[0].isdigit() else "string", spelled, span).value
        items.append(ast.Literal(value if spelled == found[0] else -value, span=span))
    return items


def _leaf(rule: str, text: str, span: Span) -> Any:
    match rule:
        case "word":
            return ast.Name(text)
        case "quoted_word" | "string":
            unquoted = text[1:-1].replace(text[0] * 2, text[0])
            return ast.Literal(unquoted) if rule == "string" else ast.Name(unquoted)
        case "number":
            if len(text) > _MAX_DIGITS:
                raise TensorQLError(f"a number may have at most {_MAX_DIGITS} digits", span)
            return ast.Literal(int(text) if text.isdigit() and int(text) < 1 << 64 else float(text))
        case "size":
            return ast.Literal(text)
    assert rule == "parameter", rule
    return ast.Parameter(text[1:])


def build_clauses(parts: list[tuple[str, Any, Span]]) -> ast.Clauses:
    written: dict[str, Span] = {}
    if len(allows := [part for part in parts if part[0] == "allow"]) > 1:  # They can only add up.
        joined = tuple(allowance for _, allowances, _ in allows for allowance in allowances)
        parts = [*(part for part in parts if part[0] != "allow"), ("allow", joined, allows[0][2])]
    for rule, _, span in parts:
        keywords = "with" if rule == "options" else rule.replace("_", " ")
        if written.setdefault(keywords, span) is not span:
            joiner = "'and'" if rule in ("where", "having", "expect") else "commas"
            hints = [f"join the two with {joiner}"] if rule not in ("label", "limit", "into") else []
            raise TensorQLError(f"a statement takes '{keywords}' only once", span, hints)
    return ast.Clauses(**{rule: value for rule, value, _ in parts}, written=written)
