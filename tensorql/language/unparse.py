"""Expressions back to text, for column headings, plans and verdicts."""

from tensorql.language import ast as n
from tensorql.language.values import constant, quoted

_LEVELS = {"or": 1, "and": 2, "not": 3, "+": 5, "-": 5, "*": 6, "/": 6}
_COMPARISON, _SIGN = 4, 7


def unparse(node: n.Node, least: int = 0) -> str:
    """`node` as text, in parentheses if it binds more loosely than `least`."""
    text, level = _spelled(node)
    return f"({text})" if level < least else text


def _spelled(node: n.Node) -> tuple[str, int]:
    match node:
        case n.Binary("in", left, n.ListOf(items)):
            return f"{unparse(left, _COMPARISON + 1)} in ({', '.join(map(unparse, items))})", _COMPARISON
        case n.Binary(symbol, left, right):
            level = _LEVELS.get(symbol, _COMPARISON)
            tighter = level + (symbol not in ("and", "or"))
            return (
                f"{unparse(left, level + (level == _COMPARISON))} {symbol} {unparse(right, tighter)}",
                level,
            )
        case n.Unary("is null", operand):
            return f"{unparse(operand, _COMPARISON + 1)} is null", _COMPARISON
        case n.Unary("not", operand):
            return f"not {unparse(operand, _LEVELS['not'])}", _LEVELS["not"]
        case n.Unary(sign, operand):
            return f"{sign}{unparse(operand, _SIGN + 1)}", _SIGN
    return _atom(node), _SIGN + 1


def _atom(node: n.Node) -> str:
    match node:
        case n.Name(name):
            return name.lower()
        case n.Literal():
            value = constant(node)
            return (
                quoted(value) if isinstance(value, str) else "null" if value is None else repr(value).lower()
            )
        case n.Call(function, arguments):
            return f"{function}({', '.join(map(unparse, arguments))})"
        case n.ListOf(items):
            return f"[{', '.join(map(unparse, items))}]"
        case n.Index(target, subscripts):
            return f"{unparse(target, _SIGN + 1)}[{', '.join(map(unparse, subscripts))}]"
        case n.Case(conditions, results, otherwise):
            arms = "".join(
                f" when {unparse(when)} then {unparse(then)}" for when, then in zip(conditions, results)
            )
            return f"case{arms}{f' else {unparse(otherwise)}' if otherwise else ''} end"
    return node.span.text if node.span else "?"
