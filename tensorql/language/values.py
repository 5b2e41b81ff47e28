"""Read the values that a statement spells out, as parameters or as constants."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.language import ast
from tensorql.language.functions import FUNCTIONS
from tensorql.language.lists import folded

NAMED_NUMBERS = {"inf": float("inf"), "nan": float("nan")}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "%": math.fmod}


class Argument(str):
    """A command-line parameter is a number or a truth value if it reads as one, and one is wanted."""

    def typed(self) -> Any:
        for convert in (int, float):
            try:
                return convert(self)
            except ValueError:
                continue
        return {"true": True, "false": False}.get(self.lower(), str(self))


def parameter_value(node: ast.Parameter, parameters: Mapping[str, object]) -> object:
    if node.name not in parameters:
        ways = f"pass it as --param {node.name}=VALUE, or as a keyword argument in Python"
        raise TensorQLError(
            f"parameter ${node.name} has no value", node.span, did_you_mean(node.name, parameters) or [ways]
        )
    return parameters[node.name]


def substitute(node: ast.AnyNode, parameters: Mapping[str, object]) -> ast.AnyNode:
    """Return `node` with literals for its parameters, except those that stand for a snapshot."""

    def visit(child: ast.Node) -> ast.Node:
        if isinstance(child, ast.Parameter):
            return _literal(parameter_value(child, parameters), child)
        if isinstance(child, ast.Option) and child.key == "base" and isinstance(child.value, ast.Parameter):
            given = parameter_value(child.value, parameters)
            if not isinstance(given, str | os.PathLike):  # A Python object, which steps call '$name'.
                return replace(child, value=ast.Literal(f"${child.value.name}", span=child.value.span))
        kept: dict[str, Any] = {}
        if isinstance(child, ast.Statement):
            kept = {"snapshots": tuple(map(visit_snapshot, child.snapshots))}
            kept["against"] = child.against and visit_snapshot(child.against)
            kept["source"] = child.source and visit_snapshot(child.source)
            child = replace(child, snapshots=(), against=None, source=None)
        elif isinstance(child, ast.Runs):
            return ast.map_children(child, visit_snapshot)
        elif isinstance(child, ast.View | ast.Pinned):
            kept = {"snapshot": visit_snapshot(child.snapshot)}
            child = replace(child, snapshot=ast.Node())
        visited = ast.map_children(child, visit)
        if (
            isinstance(visited, ast.Binary)
            and visited.operator == "in"
            and isinstance(visited.right, ast.ListOf)
        ):
            return replace(visited, right=folded(visited.right))
        return replace(visited, **kept) if kept else visited

    def visit_snapshot(child: ast.Node) -> ast.Node:
        return child if isinstance(child, ast.Parameter) else visit(child)

    return visit(node)  # type: ignore[return-value]


def _literal(value: object, node: ast.Parameter) -> ast.Node:
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) <= 1:
        value = value.tolist()
    if isinstance(value, list | tuple | set | range):
        return ast.ListOf(tuple(_literal(item, node) for item in value), span=node.span)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Real) and not isinstance(value, bool):
        value = int(value) if isinstance(value, Integral) else float(value)
    if value is not None and not isinstance(value, str | int | float):
        kind = type(value).__name__
        raise TensorQLError(f"${node.name} must be a number, text or a list here, not a {kind}", node.span)
    return ast.Literal(value, span=node.span)


def constant(node: ast.Node) -> Any:
    """Return the value of an expression that names no column.

    A bare word is its own text; a list is a tuple.
    """
    match node:
        case ast.Literal(value):
            return value.typed() if isinstance(value, Argument) else value
        case ast.Name(name):
            return NAMED_NUMBERS.get(name.lower(), name)
        case ast.ListOf(items):
            return tuple(constant(item) for item in items)
        case ast.Unary("-" | "+" as sign, operand):
            return -number(operand) if sign == "-" else number(operand)
        case ast.Binary(symbol, left, right) if symbol in _ARITHMETIC:
            try:
                return _ARITHMETIC[symbol](number(left), number(right))
            except (ArithmeticError, ValueError) as error:
                raise TensorQLError(f"cannot compute this: {error}", node.span) from None
        case ast.Call(function) if function in FUNCTIONS:
            return _called(node)
    raise TensorQLError("a plain value is needed here", node.span)


def _called(call: ast.Call) -> float:
    digits = digits_of(call)
    argument = float(number(call.arguments[0]))
    with np.errstate(all="ignore"):
        result = float(FUNCTIONS[call.function](np.array(argument), *digits))
    if math.isnan(result):
        raise TensorQLError(f"{call.function}({argument:g}) has no value", call.span)
    return result


def digits_of(call: ast.Call) -> tuple[int, ...]:
    """Return the arguments of a function after its first. Only `round` may have one."""
    if call.function == "round" and len(call.arguments) == 2:
        return (integer(call.arguments[1], "the number of digits"),)
    if len(call.arguments) != 1:
        raise TensorQLError(f"{call.function} takes one argument", call.span)
    return ()


def number(node: ast.Node, what: str = "this") -> float:
    value = constant(node)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TensorQLError(f"{what} must be a number, not {value!r}", node.span, number_hints(value))
    if isinstance(value, int) and value.bit_length() > 1000:
        raise TensorQLError(f"{what} is too large", node.span)
    return value


def number_hints(value: object) -> list[str]:
    has_comma = isinstance(value, str) and value.replace(",", "", 1).isdigit() and "," in value
    return ["write decimals with a point, not a comma"] if has_comma else []


def integer(node: ast.Node, what: str = "this") -> int:
    value = number(node, what)
    if not abs(value) < 1 << 63 or value != int(value):
        raise TensorQLError(f"{what} must be a whole number below 2^63, not {value!r}", node.span)
    return int(value)


def integers(node: ast.Node, what: str = "this") -> tuple[int, ...]:
    items = node.items if isinstance(node, ast.ListOf) else (node,)
    return tuple(integer(item, what) for item in items)


def text(node: ast.Node, what: str = "this") -> str:
    match node:
        case ast.Literal(str() as value) | ast.Name(value):
            return str(value)
    raise TensorQLError(f"{what} must be text in quotes", node.span)


def boolean(node: ast.Node, what: str = "this") -> bool:
    value = constant(node)
    if not isinstance(value, bool):
        raise TensorQLError(f"{what} must be true or false, not {value!r}", node.span)
    return value


def quoted(value: str) -> str:
    """Return `value` as a string literal."""
    return "'" + value.replace("'", "''") + "'"
