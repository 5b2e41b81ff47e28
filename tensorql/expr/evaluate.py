"""Evaluate expressions over whole columns. Over no rows, the same evaluation is the type check."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, located
from tensorql.core.statuses import EQUAL
from tensorql.expr.predicates import KIND_NAMES, compare, is_listed, is_member, joined, match_text, negation
from tensorql.expr.vector import FILLERS, KNOWN, UNKNOWN, Vector
from tensorql.language import ast, values
from tensorql.language.functions import FUNCTIONS
from tensorql.language.unparse import unparse

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": np.fmod,
}
_EXACT_INTEGERS = 2**53


class Columns(ABC):
    """`Columns` are rows whose columns can be named."""

    n_rows: int

    @abstractmethod
    def column(self, node: ast.Name | ast.Call) -> Vector:
        """Return the column, or an error that suggests the nearest one."""

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def labels(self, rows: Array) -> list[str]:
        """Return what a verdict or a figure calls these rows."""

    def statuses(self) -> Array:
        """Return each row's status code. A broken row fails any gate."""
        return np.full(self.n_rows, EQUAL)

    def n_seen(self) -> float:
        """Return how much there was to judge in all. A gate that judged nothing fails."""
        return self.n_rows

    def known(self, node: ast.Node) -> Vector | None:
        """Return a whole expression that these columns hold ready, such as a group's key."""
        return None

    def as_judged(self) -> Columns:
        """Return the same rows as a gate sees them. A value that is shown may be too unsure to pass on."""
        return self


def evaluate(node: ast.Node, columns: Columns) -> Vector:
    with located(node.span), np.errstate(all="ignore"):
        return columns.known(node) or _evaluate(node, columns)


def condition(node: ast.Node, columns: Columns) -> Vector:
    column = evaluate(node, columns)
    if column.kind not in ("truth", "null"):
        example = f"{unparse(node)} {'> 0' if column.kind == 'number' else '= …'}"
        raise TensorQLError(
            f"this is {KIND_NAMES[column.kind]}, not a condition", node.span, [f"try {example}"]
        )
    return replace(column, values=column.values.astype(bool))


def numeric(node: ast.Node, columns: Columns) -> Vector:
    column = evaluate(_typed(node), columns)
    if column.kind not in ("number", "truth", "null"):
        hints = values.number_hints(node.value) if isinstance(node, ast.Literal) else []
        raise TensorQLError(f"this is {KIND_NAMES[column.kind]}, not a number", node.span, hints)
    return replace(column, values=column.values.astype(np.int64)) if column.kind == "truth" else column


def _typed(node: ast.Node) -> ast.Node:
    """Return a command-line parameter as the number that it spells, if it does."""
    return replace(node, value=values.constant(node)) if isinstance(node, ast.Literal) else node


def _evaluate(node: ast.Node, columns: Columns) -> Vector:
    match node:
        case ast.Literal():
            return Vector.constant(values.constant(node), columns.n_rows)
        case ast.Name(name) if name.lower() in values.NAMED_NUMBERS:
            return Vector.constant(values.constant(node), columns.n_rows)
        case ast.ListOf():
            return Vector.constant(values.integers(node, "a size"), columns.n_rows)
        case ast.Call(function, arguments) if function in FUNCTIONS:
            digits = values.digits_of(node)
            return _apply(function, numeric(arguments[0], columns), *digits)
        case ast.Name() | ast.Call():
            return columns.column(node)
        case ast.Unary("not", operand):
            return _negated(operand, columns)
        case ast.Unary("is null", operand):
            return Vector.of("truth", evaluate(operand, columns).blank)
        case ast.Unary(sign, operand):
            inner = numeric(operand, columns)
            return _computed(-inner.values if sign == "-" else inner.values, inner)
        case ast.Binary():
            return _binary(node, columns)
        case ast.Case():
            return _case(node, columns)
        case ast.Index(target, (subscript,)) if (shapes := evaluate(target, columns)).kind == "list":
            axis = values.integer(subscript, "an axis")
            sizes = [shape[axis] if -len(shape) <= axis < len(shape) else None for shape in shapes.values]
            found = Vector.of_list(sizes, "number")
            return replace(found, state=np.maximum(found.state, shapes.state))
    raise TensorQLError("this cannot be used here", hints=["only a shape takes a subscript, as in shape[0]"])


def _computed(result: Array, *operands: Vector) -> Vector:
    state = reduce(np.maximum, (operand.state for operand in operands))
    blank = reduce(np.logical_or, (operand.blank for operand in operands))
    undefined = np.isnan(result) & (state == KNOWN)
    for operand in operands:
        if operand.broken is not None:
            undefined |= operand.broken
    return Vector("number", result, np.where(undefined, UNKNOWN, state), blank | np.isnan(result))


def _apply(function: str, operand: Vector, *constants: int) -> Vector:
    result = _computed(FUNCTIONS[function](operand.values, *constants), operand)
    # Where less is worse, abs would turn a broken row's -inf into the best value there is.
    return replace(result, state=np.where(operand.blank & (operand.values < 0), UNKNOWN, result.state))


def _negated(node: ast.Node, columns: Columns) -> Vector:
    """`not` moves inward first: `null and unknown` cannot be true, yet its negation can."""
    if columns.known(node) is None:
        match node:
            case ast.Unary("not", operand):
                return condition(operand, columns)
            case ast.Binary("and" | "or" as symbol, left, right):
                opposite = "or" if symbol == "and" else "and"
                return joined(opposite, _negated(left, columns), _negated(right, columns))
    return negation(condition(node, columns))


def _binary(node: ast.Binary, columns: Columns) -> Vector:
    symbol = node.operator
    if symbol in ("and", "or"):
        return joined(symbol, condition(node.left, columns), condition(node.right, columns))
    if symbol in _ARITHMETIC:
        return _arithmetic(symbol, numeric(node.left, columns), numeric(node.right, columns))
    if isinstance(node.right, ast.Members):
        return is_member(evaluate(node.left, columns), node.right)
    if isinstance(node.right, ast.Constants):
        return is_listed(evaluate(node.left, columns), node.right)
    if symbol == "in":
        assert isinstance(node.right, ast.ListOf)
        subject = evaluate(node.left, columns)
        tests = (_compare("=", subject, item, columns) for item in _members(node.right, subject))
        in_nothing = Vector.of("truth", np.zeros(columns.n_rows, bool), subject.state == UNKNOWN, UNKNOWN)
        return reduce(partial(joined, "or"), tests, in_nothing)
    if symbol in ("like", "contains", "matches"):
        return match_text(
            symbol, evaluate(node.left, columns), values.text(_literal(node.right), "a pattern")
        )
    _check_named_numbers(node)
    if isinstance(node.left, ast.Literal) and not isinstance(node.right, ast.Literal):
        mirrored = symbol.translate(str.maketrans("<>", "><"))
        return _compare(mirrored, evaluate(node.right, columns), node.left, columns)
    return _compare(symbol, evaluate(node.left, columns), node.right, columns)


def _arithmetic(symbol: str, first: Vector, second: Vector) -> Vector:
    result = _ARITHMETIC[symbol](first.values.astype(float), second.values.astype(float))
    is_whole = symbol != "/" and first.values.dtype.kind == second.values.dtype.kind == "i"
    if is_whole and (np.abs(result) < _EXACT_INTEGERS).all():
        result = result.astype(np.int64)
    column = _computed(result, first, second)
    if symbol in "+-":
        return column
    # Dividing by a broken row's worst value, or multiplying two of them, says nothing about the row.
    lost = second.blank & (second.state == KNOWN)
    if symbol == "*":
        lost &= first.blank
    return replace(column, state=np.where(lost, UNKNOWN, column.state))


def _check_named_numbers(comparison: ast.Binary) -> None:
    """`nan > 0` and `inf = 0` are meant to count, and would give one answer for every row."""
    words = [node for node in ast.walk(comparison) if isinstance(node, ast.Name | ast.Call)]
    numbers = [
        word for word in words if isinstance(word, ast.Name) and word.name.lower() in values.NAMED_NUMBERS
    ]
    for number in numbers:
        is_nan = number.name.lower() == "nan"
        if len(numbers) == len(words) or (is_nan and number in (comparison.left, comparison.right)):
            count = "n_nan" if is_nan else "n_inf"
            hint = f"{count} counts such elements in stats, and n_nonfinite in a diff"
            problem = "that nothing compares with" if is_nan else "and not a column"
            raise TensorQLError(f"'{number.name}' is a number {problem}", number.span, [hint])


def _literal(node: ast.Node) -> ast.Literal:
    if not isinstance(node, ast.Literal):
        raise TensorQLError("a pattern must be text in quotes", node.span)
    return node


def _members(listed: ast.ListOf, subject: Vector) -> tuple[ast.Node, ...]:
    """`x in $list` arrives as a list inside the list; `shape in ([2, 3])` looks the same, but is not."""
    if len(listed.items) == 1 and isinstance(inner := listed.items[0], ast.ListOf):
        one_shape = subject.kind == "list" and not any(isinstance(item, ast.ListOf) for item in inner.items)
        return listed.items if one_shape else inner.items
    return listed.items


def _compare(symbol: str, subject: Vector, other: ast.Node, columns: Columns) -> Vector:
    if isinstance(other, ast.Literal) and isinstance(other.value, str):
        with located(other.span):
            if subject.kind == "text":
                return compare(symbol, subject, str(other.value))
            if hints := values.number_hints(other.value):
                raise TensorQLError(f"'{other.value}' is not a number", hints=hints)
    try:
        return compare(symbol, subject, evaluate(other, columns))
    except TensorQLError as error:
        is_unknown = error.message.startswith("unknown column")
        if is_unknown and subject.kind == "text" and isinstance(other, ast.Name):
            error.hints = (f"text needs quotes: '{other.name}'",)
        raise


def _case(node: ast.Case, columns: Columns) -> Vector:
    results = [evaluate(result, columns) for result in (*node.results, node.otherwise or ast.Literal(None))]
    kinds = {result.kind for result in results} - {"null"}
    if len(kinds) > 1:
        raise TensorQLError(
            f"the results of a case mix {' and '.join(sorted(KIND_NAMES[kind] for kind in kinds))}"
        )
    kind = kinds.pop() if kinds else "null"
    empty = Vector.constant(FILLERS[kind], columns.n_rows)
    results = [
        replace(result, values=empty.values) if result.kind == "null" else result for result in results
    ]
    chosen = results[-1]
    tests = [condition(when, columns) for when in node.conditions]
    for test, result in reversed(list(zip(tests, results))):
        picked = np.where(test.holds, result.values, chosen.values)
        state = np.where(test.holds, result.state, chosen.state)
        blank = np.where(test.holds, result.blank, chosen.blank)
        unknown = test.state == UNKNOWN
        chosen = Vector(kind, picked, np.where(unknown, UNKNOWN, state), blank | unknown)
    return chosen
