"""Build a statement on two sources from the keywords of `tql.diff`, or from the flags of `tensorql diff`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorql.core.errors import Span
from tensorql.expr.headings import all_of
from tensorql.language import ast

DEFAULT_GATE = "status in ('equal', 'close')"

_SIDES = (ast.Parameter("ref"), ast.Parameter("act"))
_CLAUSES_OF_TEXT = ("where", "allow", "group_by", "expect", "having", "order_by", "select")
_CLAUSES_OF_A_VALUE = ("per_axis", "label", "limit", "into")


def statement_of_call(verb: str, keywords: Mapping[str, object]) -> tuple[ast.Statement, str]:
    """Return a statement on `$ref` and `$act`, with its text. A keyword that is no clause is an option.

    Each value that is not a clause's own text is the parameter of its keyword's name.
    """
    given = {key: value for key, value in keywords.items() if value is not None}
    texts = {}
    for key in _CLAUSES_OF_TEXT:
        if key in given:
            texts[key.replace("_", " ")] = _as_text(given.pop(key))
    for key in _CLAUSES_OF_A_VALUE:
        if given.pop(key, None) is not None:
            texts[key.replace("_", " ")] = f"${key}"
    against = None if given.pop("against", None) is None else ast.Parameter("against")
    options = tuple(ast.Option(key.lower(), ast.Parameter(key)) for key in given)
    clauses = replace(_clauses(texts), options=options)
    statement = ast.Statement(verb, _SIDES, clauses=clauses, against=against)
    lines = [_first_line(verb, against), *(f"{key} {text}" for key, text in texts.items())]
    if given:
        lines.append("with " + ", ".join(f"{key} = ${key}" for key in given))
    return statement, "\n".join(lines)


def _clauses(texts: Mapping[str, str]) -> ast.Clauses:
    """The commonest command has only the default gate, and is spared loading the parser."""
    if texts == {"expect": DEFAULT_GATE}:
        text = f"expect {DEFAULT_GATE}"
        passing = ast.ListOf((ast.Literal("equal"), ast.Literal("close")))
        gate = ast.Binary("in", ast.Name("status"), passing, span=Span(text, len("expect "), len(text)))
        return ast.Clauses(expect=gate, written={"expect": Span(text, 0, len(text))})
    from tensorql.language.parser import parse_clauses

    return parse_clauses(texts)


def _as_text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def statement_of_flags(verb: str, texts: Mapping[str, Sequence[str]], has_against: bool) -> ast.Statement:
    """Return a statement on `$ref` and `$act`. `texts` has what was given for each clause, once or more.

    Each text is parsed alone, so that it cannot reach into another or add a clause.
    """
    parsed = {keyword: [_clauses({keyword: text}) for text in given] for keyword, given in texts.items()}
    spans = {keyword: _joined_span(keyword, parts) for keyword, parts in parsed.items() if parts}
    clauses = ast.Clauses(
        where=_all_of([part.where for part in parsed["where"]], spans.get("where")),
        options=tuple(option for part in parsed["with"] for option in part.options),
        allow=tuple(allowance for part in parsed["allow"] for allowance in part.allow),
        expect=_all_of([part.expect for part in parsed["expect"]], spans.get("expect")),
        written=spans,
    )
    against = ast.Parameter("against") if has_against else None
    text = "\n".join([_first_line(verb, against), *(span.text for span in spans.values())])
    return ast.Statement(verb, _SIDES, clauses=clauses, against=against, span=Span(text, 0, len(text)))


def _first_line(verb: str, against: ast.Parameter | None) -> str:
    return f"{verb} $ref $act" + (" against $against" if against else "")


def _joined_span(keyword: str, parts: Sequence[ast.Clauses]) -> Span:
    """Spell several clauses of one kind as one, for reports and messages to show."""
    spans = [part.written[keyword] for part in parts]
    if len(spans) == 1:
        return spans[0]
    bodies = [span.text.removeprefix(keyword).strip() for span in spans]
    if keyword in ("where", "expect"):
        text = f"{keyword} " + " and ".join(f"({body})" for body in bodies)
    else:
        text = f"{keyword} " + ", ".join(bodies)
    return Span(text, 0, len(text))


def _all_of(conditions: Sequence[ast.Node | None], clause: Span | None) -> ast.Node | None:
    joined = all_of([condition for condition in conditions if condition is not None])
    if joined is None or clause is None or len(conditions) == 1:
        return joined
    return replace(joined, span=replace(clause, start=clause.script.index("(")))
