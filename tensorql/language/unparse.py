"""Turn expressions, view steps and sources back into text, for column headings, plans and verdicts."""

from tensorql.language import ast
from tensorql.language.grammar import is_name
from tensorql.language.values import constant, quoted

_LEVELS = {"or": 1, "and": 2, "not": 3, "+": 5, "-": 5, "*": 6, "/": 6, "%": 6}
_COMPARISON = 4
_SIGN = 7
_STEP_KEYWORDS = {"map": "to", "derive": "from", "gather": "axis"}


def unparse(node: ast.Node, least: int = 0) -> str:
    """Return `node` as text, in parentheses if it binds more loosely than `least`."""
    text, level = _spelled(node)
    return f"({text})" if level < least else text


def unparse_source(node: ast.Node) -> str:
    """Spell a snapshot as a statement does: a name in its own case, a path, a parameter, pins or a view."""
    match node:
        case ast.Name(name):
            return name if is_name(name) else _backticked(name)
        case ast.Runs(members):
            return f"({', '.join(map(unparse_source, members))})"
        case ast.Pinned(snapshot, pins):
            return f"{unparse_source(snapshot)}[{', '.join(map(unparse_option, pins))}]"
        case ast.View(snapshot, (ast.Step("pick", (name,)),)):
            return f"{unparse_source(snapshot)}[{_text(name)}]"
        case ast.View(snapshot, steps):
            return f"({' | '.join([unparse_source(snapshot), *map(_step, steps)])})"
    return _text(node)


def unparse_option(option: ast.Option) -> str:
    """Spell a pin or an item of `with`. A bare word there is text, so it keeps its case."""
    value = option.value
    return f"{option.key}={unparse_source(value) if isinstance(value, ast.Name) else unparse(value)}"


def _step(step: ast.Step) -> str:
    match step.verb, step.arguments:
        case "dequantize", _:
            return step.verb
        case "sort", (*sorted_patterns, key):
            return f"sort {', '.join(map(_text, sorted_patterns))} by {_text(key)}"
        case "sort_like", (*sorting, other):
            return f"{_step(ast.Step('sort', tuple(sorting)))} like {_text(other)}"
        case "stack" | "unstack", (source, template, axis):
            return f"{step.verb} {_text(source)} to {_text(template)} axis {unparse(axis)}"
        case "split", (source, ast.ListOf(templates), *numbers):
            given = zip(("sizes", "groups", "axis"), numbers)
            rest = " ".join(f"{word} {unparse(value)}" for word, value in given if value != ast.Literal(None))
            return f"split {_text(source)} into {', '.join(map(_text, templates))} {rest}"
    if step.verb in ("keep", "skip", "pick", "merge"):
        return f"{step.verb} {', '.join(map(_text, step.arguments))}"
    pattern = _text(step.arguments[0])
    if step.verb == "rename_by_node":
        return f"rename {pattern} by node"
    if step.verb == "rename":
        return f"rename {pattern} to {_text(step.arguments[1])}"
    return f"{step.verb} {pattern} {_STEP_KEYWORDS[step.verb]} {unparse(step.arguments[1])}"


def _text(node: ast.Node) -> str:
    """A path or a pattern is text, even if it came from the command line and reads as a number."""
    return (
        quoted(node.value) if isinstance(node, ast.Literal) and isinstance(node.value, str) else unparse(node)
    )


def _backticked(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _spelled(node: ast.Node) -> tuple[str, int]:
    match node:
        case ast.Binary("in", left, ast.ListOf(items)):
            return f"{unparse(left, _COMPARISON + 1)} in ({', '.join(map(unparse, items))})", _COMPARISON
        case ast.Binary(symbol, left, right):
            level = _LEVELS.get(symbol, _COMPARISON)
            left_text = unparse(left, level + 1 if level == _COMPARISON else level)
            right_text = unparse(right, level if symbol in ("and", "or") else level + 1)
            return f"{left_text} {symbol} {right_text}", level
        case ast.Unary("is null", operand):
            return f"{unparse(operand, _COMPARISON + 1)} is null", _COMPARISON
        case ast.Unary("not", operand):
            return f"not {unparse(operand, _LEVELS['not'])}", _LEVELS["not"]
        case ast.Unary(sign, operand):
            return f"{sign}{unparse(operand, _SIGN + 1)}", _SIGN
    return _atom(node), _SIGN + 1


def _atom(node: ast.Node) -> str:
    match node:
        case ast.Name(name):
            return name.lower()
        case ast.Literal():
            value = constant(node)
            if value is None:
                return "null"
            return quoted(value) if isinstance(value, str) else repr(value).lower()
        case ast.Call(function, arguments):
            return f"{function}({', '.join(map(unparse, arguments))})"
        case ast.ListOf(items):
            return f"[{', '.join(map(unparse, items))}]"
        case ast.Index(target, subscripts):
            return f"{unparse(target, _SIGN + 1)}[{', '.join(map(unparse, subscripts))}]"
        case ast.Case(conditions, results, otherwise):
            arms = [f"when {unparse(when)} then {unparse(then)}" for when, then in zip(conditions, results)]
            if otherwise:
                arms.append(f"else {unparse(otherwise)}")
            return " ".join(["case", *arms, "end"])
        case ast.Parameter(name):
            return f"${name}"
        case ast.Members(text):
            return text
        case ast.Constants(kind, constants):
            return f"({', '.join(quoted(item) if kind == 'text' else repr(item) for item in constants)})"
        case ast.Subquery(ast.Statement(span=span)) if span:
            return " ".join(span.text.split())
        case ast.Subquery(name):
            return unparse_source(name)
        case ast.Step():
            return _step(node)
        case ast.View() | ast.Pinned() | ast.Runs():
            return unparse_source(node)
    return node.span.text if node.span else "?"
