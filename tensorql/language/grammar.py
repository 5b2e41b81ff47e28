"""The grammar becomes a parser here. Its tables take a third of a small query to build, so they are kept."""

from __future__ import annotations

import os
import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import lark

QUERY_VERBS = ("list", "stats", "diff", "why", "worst", "hist", "heatmap", "peek", "watch")
"""These verbs have rows, and so can stand inside another statement."""
_AFTER_A_NAME = (
    "across|against|allow|and|as|asc|axis|between|contains|desc|else|end|expect|for|from|group|having|in|into|is|"
    "label|like|limit|matches|not|or|order|per|replace|select|then|to|when|where|with"
)
LIST_ITEM = r"""('[^']*+(''[^']*+)*+'|"[^"]*+(""[^"]*+)*+"|-?[0-9]++(\.[0-9]++)?(e[+-]?[0-9]++)?)"""
_LOOKAHEAD_PARTS = {
    "<ITEM>": LIST_ITEM,
    "<GAP>": r"(\s|(#|--(?!\S)).*+)*+",
    "<VERB>": "|".join(QUERY_VERBS),
    "<OPERAND>": rf"""(['"`$(]|(?!({_AFTER_A_NAME})\b)[^\W\d])""",
}


@cache
def grammar() -> lark.Lark:
    import lark

    shipped = Path(__file__).with_name("tensorql.lark")
    in_checkout = Path(__file__).parents[2] / "grammar" / "tensorql.lark"
    text = (shipped if shipped.exists() else in_checkout).read_text("utf-8")
    return lark.Lark(
        re.sub("|".join(_LOOKAHEAD_PARTS), lambda part: _LOOKAHEAD_PARTS[part[0]], text),
        start=["script", "lone_clause"],
        parser="lalr",
        propagate_positions=True,
        maybe_placeholders=False,
        cache=_tables_path() or False,
    )


def _tables_path() -> str | None:
    """The tables are a pickle, so they go in the user's own folder, never in lark's shared default."""
    with suppress(OSError, RuntimeError):  # There is no home, or it cannot be written.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorql"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # One file for each install, so that two versions do not keep replacing each other's tables.
        return str(folder / f"grammar-{zlib.crc32(os.fsencode(__file__)):08x}.pickle")
    return None


@cache
def keywords() -> dict[str, str]:
    """Return each keyword, by the name of its terminal."""
    spelled = {terminal.name: terminal.name.lstrip("_").lower() for terminal in grammar().terminals}
    return {
        name: word
        for name, word in spelled.items()
        if grammar().get_terminal(name).pattern.value == rf"{word}\b"
    }


def is_name(text: str) -> bool:
    """Tell whether it can stand as a name without backticks."""
    return re.fullmatch(grammar().get_terminal("NAME").pattern.to_regexp(), text) is not None
