"""The parser's state tells what may come next in a statement that is being typed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import field
from functools import cache
from typing import Literal

from lark import Token, UnexpectedInput

from tensorql.core.records import dataclass
from tensorql.language.grammar import QUERY_VERBS, grammar, keywords

Role = Literal[
    "snapshot", "path", "tensor", "status", "dtype", "column", "metric", "option", "allowance",
    "coordinate", "condition", "condition parameter", "function", "setting", "listing", "split option",
    "result", "source",
]  # fmt: skip

_CLAUSES = frozenset(
    "where with allow per group expect label having order limit select into for across against".split()  # noqa: SIM905
)
_AFTER_KEYWORD: dict[str, Role] = {
    "drop": "snapshot",
    "verify": "snapshot",
    "show": "listing",
    "set": "setting",
    "across": "coordinate",
}
_ALIASES = {"describe": "list", "ls": "list"}
_LIST_ITEMS: dict[str, Role] = {"with": "option", "allow": "allowance", "for": "condition"}
_COMPARED_WITH: dict[str, Role] = {
    "name": "tensor",
    "prefix": "tensor",
    "mask": "tensor",
    "status": "status",
    "dtype": "dtype",
}


@dataclass(frozen=True)
class Expectation:
    partial: str = ""
    """`partial` is what has been typed of the word or string."""
    quote: str = ""
    """`quote` is the quote that opened it."""
    keywords: tuple[str, ...] = ()
    role: Role | None = None
    """`role` is what a name or a string would be here."""
    verb: str = ""
    snapshots: tuple[str, ...] = ()
    """`snapshots` holds the names and quoted paths that the statement has so far, as written."""
    callee: str = ""
    """`callee` is the word before the innermost open parenthesis."""


@cache
def _lexeme() -> re.Pattern[str]:
    exact = {"comment": "COMMENT", "string": "STRING", "name": "QUOTED_NAME", "number": "NUMBER"}
    patterns = {kind: grammar().get_terminal(name).pattern.to_regexp() for kind, name in exact.items()}
    patterns |= {"open": r"['\"`][\s\S]*", "parameter": r"\$\w*", "word": r"\w+", "other": r"\s+|."}
    return re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in patterns.items()))


def lexemes(text: str) -> Iterator[tuple[str, str]]:
    """Cut any text, even half typed, into kinds and pieces. The kind `open` is a string with no end yet."""
    return ((str(found.lastgroup), found[0]) for found in _lexeme().finditer(text))


@dataclass
class _Place:
    """A place says where in its statement a run of tokens has got to."""

    verb: str = ""
    clause: str = ""
    step: str = ""
    previous: str = ""
    last_name: str = ""
    callees: list[str] = field(default_factory=list)
    """`callees` holds the token before each open bracket, or `[` for a square one."""
    step_depth: int = 0
    snapshots: list[str] = field(default_factory=list)
    outer: _Place | None = None
    """`outer` is the statement whose parenthesis this one is in."""

    def after(self, token: Token) -> _Place:
        if token == ";" or token.type in ("_EQUALS_QUERY", "_FROM_VERB"):
            return _Place(outer=None if token == ";" else self.outer)
        if token.type == "_OPEN_QUERY":
            return _Place(outer=self)
        if token == ")" and not self.callees and self.outer:
            self.outer.previous = ")"
            if self.outer.verb == "from":
                self.outer.verb = self.verb
                self.outer.snapshots = self.snapshots
            return self.outer
        self.advance(token)
        return self

    def advance(self, token: Token) -> None:
        word = keywords().get(token.type, "")
        if word == "from" and self.verb in ("", "select"):
            self.verb = word
            self.clause = ""
        elif word and word not in ("explain", "analyze", "plot") and not self.verb:
            self.verb = _ALIASES.get(word, word)
            self.clause = word if word == "select" else ""
        elif word in _CLAUSES and not self.callees and self.step != "split":
            self.clause = word
        elif self.previous == "|":
            self.step = word
            self.step_depth = len(self.callees)
        elif token in ("(", "["):
            self.callees.append("[" if token == "[" else self.previous)
        elif token in (")", "]"):
            self.callees.pop()
            self.step = self.step if len(self.callees) >= self.step_depth else ""
        elif token.type in ("NAME", "QUOTED_NAME", "STRING") and self.wants_snapshot:
            self.snapshots.append(str(token))
        self.previous = token.lower()
        self.last_name = self.previous if token.type == "NAME" else self.last_name

    @property
    def wants_snapshot(self) -> bool:
        if self.clause not in ("", "against") or self.step or "[" in self.callees:
            return False
        if self.verb == "peek":
            return not self.snapshots or self.previous in ("(", ",")
        if self.verb in ("ingest", "export"):
            return not self.snapshots or self.previous == ","
        return self.verb != "set" and self.previous != "let"

    @property
    def wants_tensor(self) -> bool:
        return (self.verb, self.clause) == ("peek", "") and not self.wants_snapshot and not self.callees

    @property
    def may_nest(self) -> bool:
        """Tell whether a statement could start here, which the grammar sees only once a snapshot follows."""
        if self.previous == "(":
            return self.callees[-1] in ("in", "from")
        return (self.verb, self.previous) in (("let", "="), ("from", "from"))

    def name_role(self) -> Role | None:
        if self.previous in _AFTER_KEYWORD and self.previous in (self.verb, self.clause):
            return _AFTER_KEYWORD[self.previous]
        if self.previous == "in":
            return "result"
        if self.wants_snapshot:
            return "source" if self.verb == "from" else "snapshot"
        if self.step:
            return "split option" if self.step == "split" else "function"
        if self.clause in ("", "against"):
            is_pin = "[" in self.callees and self.previous in ("[", ",") and len(self.snapshots) > 0
            return "coordinate" if is_pin else None
        if self.clause == "for" and self.callees:
            return "condition parameter" if self.previous in ("(", ",") else None
        if self.clause in _LIST_ITEMS:
            starts_item = self.previous in (self.clause, ",") and not self.callees
            return _LIST_ITEMS[self.clause] if starts_item else None
        if self.previous == "as" or self.clause == "limit":
            return None
        return "column" if self.clause == "where" and self.verb == "list" else "metric"

    def string_role(self) -> Role | None:
        if self.step == "merge":
            return "path"
        if self.step:
            return "dtype" if self.callees[-1:] == ["cast"] else "tensor"
        if self.wants_snapshot or self.clause == "into" or (self.verb, self.previous) == ("export", "to"):
            return "path"
        is_picking = self.previous == "[" and not self.clause
        is_peeking = self.verb == "peek" and not self.clause
        if self.previous == "like" or is_picking or is_peeking:
            return "tensor"
        column = self.last_name.removeprefix("ref_").removeprefix("act_")
        return _COMPARED_WITH.get(column) if self.clause != "label" else None


def expected(text: str) -> Expectation:
    """Return what may come at a cursor at the end of `text`."""
    kind, piece = [("other", ""), *lexemes(text)][-1]
    if kind in ("comment", "parameter", "number", "string", "name"):
        return Expectation()
    typed = piece if kind in ("word", "open") else ""
    before = text[: len(text) - len(typed)]
    # The lexer looks past a verb for a snapshot, so a name stands in for what is yet to be typed.
    parser = grammar().parse_interactive(f"{before} _", start="script")
    place = _Place()
    try:
        for token in parser.lexer_thread.lex(parser.parser_state):
            if token.start_pos >= len(before):
                break
            parser.feed_token(token)
            place = place.after(token)
    except UnexpectedInput as error:
        if (error.pos_in_stream or 0) < len(before):
            return Expectation()
    accepted = parser.accepts()
    quote = typed[0] if kind == "open" else ""
    takes_text = "STRING" in accepted
    only_text_fits = takes_text and ("NAME" not in accepted or place.wants_tensor)
    if quote in ("'", '"') or only_text_fits:
        role = place.string_role() if takes_text else None
    else:
        role = place.name_role() if "NAME" in accepted else None
    offered = {word for name, word in keywords().items() if name in accepted}
    if place.may_nest:
        offered.update(QUERY_VERBS)
    words = () if quote else tuple(sorted(offered))
    partial = typed[1:].replace(quote * 2, quote) if quote else typed
    callee = place.callees[-1] if place.callees else ""
    return Expectation(partial, quote, words, role, place.verb, tuple(place.snapshots), callee)
