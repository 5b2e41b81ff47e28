"""Scripts to statements, with errors that say what was expected."""

from __future__ import annotations

import re
from collections.abc import Iterable

from lark import UnexpectedInput, UnexpectedToken

from tensorql.core.errors import Span, TensorQLError, did_you_mean
from tensorql.language.ast import Statement
from tensorql.language.builder import build
from tensorql.language.grammar import grammar, keywords

MAX_SCRIPT_LENGTH = 1_000_000

_DESCRIPTIONS = {
    "NAME": "a name",
    "STRING": "a quoted string",
    "NUMBER": "a number",
    "COMPARISON": "a comparison",
    "SEMICOLON": "';'",
    "COMMA": "','",
    "EQUALS": "'='",
    "RPAR": "')'",
    "RSQB": "']'",
}
_WORD = re.compile(r"\w+|\S")
_BARE_PATH = re.compile(r"[\w~./\\:-]*[./\\][\w~./\\-]+")


class UnfinishedError(TensorQLError):
    """The script stops in the middle of a statement, so a REPL should ask for another line."""


def parse(script: str, origin: str | None = None) -> list[Statement]:
    """Every statement of `script`. `origin` is the file that errors should name."""
    if not isinstance(script, str):
        raise TensorQLError(f"a script is text, not {type(script).__name__}")
    if len(script) > MAX_SCRIPT_LENGTH:
        raise TensorQLError(f"the script is longer than the limit of {MAX_SCRIPT_LENGTH:,} characters")
    try:
        tree = grammar().parse(script)
    except UnexpectedInput as error:
        raise _syntax_error(error, script, origin) from None
    statements: list[Statement] = build(tree, script, origin)
    return statements


def _syntax_error(error: UnexpectedInput, script: str, origin: str | None) -> TensorQLError:
    accepted = error.interactive_parser.accepts() if error.interactive_parser else set()
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        end = error.token.end_pos or len(script)
        return UnfinishedError(
            "the statement is unfinished", Span(script, end, end + 1, origin), _expected(accepted)
        )
    start = error.pos_in_stream or 0
    found = _WORD.match(script, start)
    word = found[0] if found else script[start : start + 1]
    span = Span(script, start, start + len(word), origin)
    if word in ("'", '"', "`") and script.count(word, start) % 2:
        return UnfinishedError(f"this {word} is never closed", span)
    if word in "‘’“”„´":
        return TensorQLError(f"{word} is a curly quote", span, ["use a straight quote: ' or \""])
    if word in "−–—":
        return TensorQLError(f"{word} is a typographic dash", span, ["use a plain minus sign: -"])
    if word == "," and re.fullmatch(r"\d,\d", script[max(0, start - 1) : start + 2]):
        return TensorQLError(
            "a number cannot hold a comma", span, ["write decimals with a point, as in 0.001"]
        )
    return TensorQLError(f"unexpected '{word[:40]}'", span, _advice(word, script, start, accepted))


def _advice(word: str, script: str, start: int, accepted: set[str]) -> list[str]:
    line_start = max(script.rfind("\n", 0, start) + 1, start - 300)
    for path in _BARE_PATH.finditer(script, line_start, start + 300):
        if path.start() <= start < path.end() and re.search(r"[^\W\de]", path[0]):
            return [f"a path or a tensor name needs quotes: '{path[0]}'"]
    if word.lower() == "select" and _statement_starts() <= {name.lstrip("_") for name in accepted}:
        return ["a statement starts with its verb, as in: stats SNAP select name, mean"]
    if nearest := did_you_mean(word, (keywords()[name] for name in accepted & keywords().keys())):
        return nearest
    if word.lower() in keywords().values() and "NAME" in accepted:
        return [*_expected(accepted), f"'{word}' is a reserved word; as a name it needs backticks: `{word}`"]
    if "SEMICOLON" in accepted and word.upper() in _statement_starts():
        return ["is a ';' missing before this?"]
    return _expected(accepted)


def _statement_starts() -> set[str]:
    return {name.lstrip("_") for name in grammar().parse_interactive("").accepts()}


def _expected(accepted: Iterable[str]) -> list[str]:
    things = [text for name, text in _DESCRIPTIONS.items() if name in accepted]
    things += sorted(keywords()[name] for name in accepted if name in keywords())
    if len(things) < 2:
        return [f"expected {thing}" for thing in things]
    return [f"expected {', '.join(things[:-1])} or {things[-1]}"]
