"""Parse scripts into statements, with errors that say what was expected."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from lark import Token, UnexpectedInput, UnexpectedToken

from tensorql.core.errors import Span, TensorQLError, did_you_mean
from tensorql.language.ast import Clauses, Statement
from tensorql.language.builder import build, build_clauses
from tensorql.language.grammar import grammar, is_name, keywords

MAX_SCRIPT_LENGTH = 1_000_000
_LONGEST_FOLLOW_UP = 1000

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
_IN_OTHER_ENGINES = "hand the result to DuckDB or Polars for that, in Python: duckdb.sql('… from result …')"
_WORD = re.compile(r"\w+|\S")
_BARE_PATH = re.compile(r"[\w~./\\:-]*[./\\][\w~./\\-]+")


class UnfinishedError(TensorQLError):
    """The script stops in the middle of a statement, so a REPL should ask for another line."""


def parse(script: str, origin: str | None = None) -> list[Statement]:
    """Return every statement of `script`. `origin` is the file that errors should name."""
    if not isinstance(script, str):
        raise TensorQLError(f"a script is text, not {type(script).__name__}")
    statements: list[Statement] = _parsed("script", script, origin)
    return statements


def parse_clauses(texts: Mapping[str, str | None]) -> Clauses:
    """Return the clauses of a statement, from the text that follows each keyword. `None` leaves a clause out.

    Each text is parsed alone, so it cannot add another clause or statement. Parameters stay as they are.
    """
    sources = [f"{keyword} {text}" for keyword, text in texts.items() if text is not None]
    return build_clauses([_parsed("lone_clause", source, None) for source in sources])


def _parsed(rule: str, script: str, origin: str | None) -> Any:
    if len(script) > MAX_SCRIPT_LENGTH:
        message = f"the script is longer than the limit of {MAX_SCRIPT_LENGTH:,} characters"
        raise TensorQLError(message, hints=["in Python, a long list can be a parameter: name in $names"])
    try:
        return build(grammar().parse(script, start=rule, on_error=_take_as_a_name), script, origin)
    except UnexpectedInput as unexpected:
        error = _syntax_error(unexpected, rule, script, origin)
    except TensorQLError as refused:
        error = refused
    if rule == "script" and error.span:
        from tensorql.language.guesses import guess_hints

        if hints := guess_hints(script, error.span.start, _unparsed):
            raise TensorQLError(error.message, error.span, hints)
        if error.span.start == 0 and (hints := follow_up_hints("diff REF ACT", script)):
            error.hints = (hints[0].replace("try:", "this belongs at the end of a statement, as in:", 1),)
    raise error


def _unparsed(script: str) -> int | None:
    try:
        build(grammar().parse(script, start="script", on_error=_take_as_a_name), script, None)
    except UnexpectedInput as error:
        is_at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        return 0 if is_at_end else len(script) - (error.pos_in_stream or 0)
    except TensorQLError:
        return 0
    return None


def follow_up_hints(previous: str, fragment: str) -> list[str]:
    """Return hints for clauses that were typed alone, as if to refine the statement before."""
    from tensorql.language.guesses import guess_hints

    joined = f"{previous} {fragment.strip().rstrip(';')}"
    if not joined.isprintable() or len(joined) > _LONGEST_FOLLOW_UP:
        return []
    return [f"try: {joined}"] if _unparsed(joined) is None else guess_hints(joined, len(previous), _unparsed)


def _take_as_a_name(error: UnexpectedInput) -> bool:
    """The lexer takes `from` or `desc` for a keyword after any name, even where it cannot be one."""
    if not isinstance(error, UnexpectedToken) or not is_name(error.token):
        return False
    parser = error.interactive_parser
    if "NAME" not in parser.accepts():
        return False
    parser.feed_token(Token.new_borrow_pos("NAME", error.token.value, error.token))
    return True


def _syntax_error(error: UnexpectedInput, rule: str, script: str, origin: str | None) -> TensorQLError:
    accepted = error.interactive_parser.accepts() if error.interactive_parser else set()
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        end = error.token.end_pos or len(script)
        what = "clause" if rule == "lone_clause" else "statement"
        return UnfinishedError(
            f"the {what} is unfinished", Span(script, end, end + 1, origin), _expected(accepted)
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
    if rule == "lone_clause" and "$END" in accepted and (word == ";" or word.upper() in _starts(rule)):
        hint = "only one clause fits here; for more, write the whole statement and pass it to query()"
        return TensorQLError(f"unexpected '{word}'", span, [hint])
    return TensorQLError(f"unexpected '{word[:40]}'", span, _advice(word, script, start, accepted))


def _advice(word: str, script: str, start: int, accepted: set[str]) -> list[str]:
    line_start = max(script.rfind("\n", 0, start) + 1, start - 300)
    for path in _BARE_PATH.finditer(script, line_start, start + 300):
        if path.start() <= start < path.end() and re.search(r"[^\W\de]", path[0]):
            return [f"a path or a tensor name needs quotes: '{path[0]}'"]
    if re.search(r"\bplot\s+$", script[:start], re.IGNORECASE):
        return ["plot takes a whole statement, as in: plot diff REF ACT group by step"]
    if word.lower() in ("join", "union", "over", "offset"):
        return [_IN_OTHER_ENGINES]
    nearest = did_you_mean(word, (keywords()[name] for name in accepted & keywords().keys()))
    if nearest and len(word) > 1:
        return nearest
    if word.lower() in keywords().values() and "NAME" in accepted:
        return [*_expected(accepted), f"'{word}' is a reserved word; as a name it needs backticks: `{word}`"]
    if "SEMICOLON" in accepted and word.upper() in _starts("script"):
        return ["is a ';' missing before this?"]
    return _expected(accepted)


def _starts(rule: str) -> set[str]:
    """Return the terminals that a rule of the grammar can start with."""
    return {name.lstrip("_") for name in grammar().parse_interactive("", start=rule).accepts()}


def _expected(accepted: Iterable[str]) -> list[str]:
    things = [text for name, text in _DESCRIPTIONS.items() if name in accepted]
    things += sorted(keywords()[name] for name in accepted if name in keywords())
    if len(things) < 2:
        return [f"expected {thing}" for thing in things]
    return [f"expected {', '.join(things[:-1])} or {things[-1]}"]
