"""A tensor expression is checked once, and then built into a lazy tensor for each match of a step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorql.core.dtypes import dtype_named
from tensorql.core.errors import TensorQLError, did_you_mean, located
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.language import ast, values
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.derived import Derived
from tensorql.views.operations.elementwise import TESTS, tested
from tensorql.views.operations.slice import sliced
from tensorql.views.operations.undecodable import over
from tensorql.views.steps.arguments import subscript_key
from tensorql.views.steps.functions import FUNCTIONS, Reference

MAX_DEPTH = 100
MAX_OPERATIONS = 100_000

SUBJECT = Reference("x", "")
"""This stands for `x`. No snapshot has an empty name, so no `tensor(…)` equals it."""

_CONSTANTS: dict[str, Callable[[ast.Node, str], Any]] = {
    "int": values.integer,
    "Sequence[int]": values.integers,
    "float": values.number,
    "bool": values.boolean,
    "Widths": lambda node, what: _widths(node, what),
    "str": values.text,
    "DType": lambda node, what: dtype_named(values.text(node, what)),
}


@dataclass(frozen=True)
class Operation:
    """An operation is a call whose arguments are plain values, `Reference`s or further operations."""

    build: Callable[..., Tensor]
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    node: ast.Node


Expression = Operation | Reference


def bind(node: ast.Node) -> Expression:
    bound = _operand(node)
    if not isinstance(bound, Operation | Reference):
        raise TensorQLError("a tensor is needed here, not a number", node.span)
    return bound


def references(expression: object) -> Iterator[Reference]:
    if isinstance(expression, Reference):
        yield expression
    elif isinstance(expression, Operation):
        for argument in (*expression.arguments, *expression.keywords.values()):
            yield from references(argument)


def build(expression: Expression, tensors: Mapping[Reference, Tensor]) -> Tensor:
    """Return the lazy result, given a tensor for each of the expression's references."""
    return over(lambda found: _build(expression, dict(zip(tensors, found))), list(tensors.values()))


def _build(expression: Any, tensors: Mapping[Reference, Tensor]) -> Any:
    if isinstance(expression, Reference):
        return tensors[expression]
    if not isinstance(expression, Operation):
        return expression
    arguments = [_build(argument, tensors) for argument in expression.arguments]
    keywords = {key: _build(argument, tensors) for key, argument in expression.keywords.items()}
    with located(expression.node.span):
        tensor = expression.build(*arguments, **keywords)
        if isinstance(tensor, Derived) and (tensor.depth > MAX_DEPTH or tensor.n_operations > MAX_OPERATIONS):
            limits = f"{MAX_DEPTH} deep and {MAX_OPERATIONS:,} in all"
            raise TensorQLError(f"too many operations on one tensor; the limits are {limits}")
    return tensor


def _operand(node: ast.Node) -> Expression | float:
    match node:
        case ast.Name("x" | "X"):
            return SUBJECT
        case ast.Name(name) if name.lower() not in values.NAMED_NUMBERS:
            hint = f"the tensor in hand is x; for another, write tensor({values.quoted(name)})"
            raise TensorQLError(f"unknown name '{name}'", node.span, [hint])
        case ast.Literal(str() as name) if isinstance(values.constant(node), str):
            raise TensorQLError("text is not a tensor", node.span, [f"write tensor({values.quoted(name)})"])
        case ast.Name() | ast.Literal():
            return values.number(node)
        case ast.Unary("+", operand):
            return _operand(operand)
        case ast.Unary("-", operand):
            return _arithmetic("*", _operand(operand), -1, node)
        case ast.Binary("+" | "-" | "*" | "/" as symbol, left, right):
            return _arithmetic(symbol, _operand(left), _operand(right), node)
        case ast.Index(target, subscripts):
            return Operation(sliced, (bind(target), subscript_key(subscripts)), {}, node)
        case ast.Call():
            return _call(node)
    hint = "it can hold x, tensor('name'), numbers, + - * /, slices and tensor functions"
    if isinstance(node, ast.Binary | ast.Unary) and node.operator in TESTS:
        hint = "a condition belongs in where, as in where(x > 0, 1, 0)"
    raise TensorQLError("this has no meaning in a tensor expression", node.span, [hint])


def _condition(node: ast.Node) -> Expression | float:
    if isinstance(node, ast.Binary | ast.Unary) and node.operator in TESTS:
        return _operation(tested, (node.operator, *map(_condition, ast.children(node))), {}, node)
    return _operand(node)


def _positions(node: ast.Node) -> Expression | tuple[int, ...]:
    found = None if isinstance(node, ast.ListOf) else _operand(node)
    return found if isinstance(found, Operation | Reference) else values.integers(node, "indices")


def _widths(node: ast.Node, what: str) -> list[tuple[int, ...]]:
    if isinstance(node, ast.ListOf) and any(isinstance(item, ast.ListOf) for item in node.items):
        return [values.integers(item, what) for item in node.items]
    return [values.integers(node, what)]


def _operation(
    build: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], node: ast.Node
) -> Expression | float:
    """A function of numbers alone is computed at once."""
    if any(isinstance(argument, Operation | Reference) for argument in (*arguments, *keywords.values())):
        return Operation(build, arguments, keywords, node)
    with located(node.span):
        number: float = build(*arguments, **keywords)
    return number


def _arithmetic(symbol: str, left: Any, right: Any, node: ast.Node) -> Expression | float:
    if isinstance(left, int | float) and isinstance(right, int | float):
        return values.number(ast.Binary(symbol, ast.Literal(left), ast.Literal(right), span=node.span))
    return Operation(combined, (symbol, left, right), {}, node)


def _call(call: ast.Call) -> Expression | float:
    function = FUNCTIONS.get(call.function)
    if function is None:
        hints = did_you_mean(call.function, FUNCTIONS) or [f"there are {', '.join(FUNCTIONS)}"]
        raise TensorQLError(f"unknown tensor function '{call.function}'", call.span, hints)
    usage = [f"write it like {function.usage}"]
    positional: list[ast.Node] = []
    named: dict[str, ast.Node] = {}
    tests_first = next(iter(function.signature.parameters.values())).annotation == "Condition"
    for argument in call.arguments:
        match argument:
            case ast.Binary("=", ast.Name(key), value) if positional or not tests_first:
                if named.setdefault(key.lower(), value) is not value:
                    raise TensorQLError(f"'{key}' is given twice", argument.span)
            case _:
                positional.append(argument)
    try:
        given = function.signature.bind(*positional, **named)
    except TypeError as error:
        raise TensorQLError(f"{call.function}: {error}", call.span, usage) from None
    for key, nodes in given.arguments.items():
        parameter = function.signature.parameters[key]
        try:
            if parameter.kind is parameter.VAR_POSITIONAL:
                given.arguments[key] = [_read(parameter, node) for node in nodes]
            else:
                given.arguments[key] = _read(parameter, nodes)
        except TensorQLError as error:
            error.hints = error.hints or tuple(usage)
            raise
    if function.signature.return_annotation == Reference.__name__:
        reference: Reference = function.build(*given.args, **given.kwargs)
        if reference.snapshot == "":
            raise TensorQLError("a snapshot's name cannot be empty", call.span)
        return reference
    return _operation(function.build, given.args, given.kwargs, call)


def _read(parameter: inspect.Parameter, node: ast.Node) -> Any:
    kind = parameter.annotation.removesuffix(" | None")
    with located(node.span):
        if kind in _CONSTANTS:
            return _CONSTANTS[kind](node, parameter.name)
        readers = {"Tensor": bind, "Operand": _operand, "Condition": _condition, "Indices": _positions}
        return readers[kind](node)
