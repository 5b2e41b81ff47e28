"""The grammar as a parser. Its tables take a third of a small query to build, so they are kept."""

from __future__ import annotations

import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import lark

from tensorql.core.errors import TensorQLError
from tensorql.io.atomic import replacing

_OPTIONS: dict[str, Any] = {
    "start": ["script", "lone_clause"],
    "parser": "lalr",
    "propagate_positions": True,
    "maybe_placeholders": False,
}


@cache
def grammar() -> lark.Lark:
    shipped = Path(__file__).with_name("tensorql.lark")
    in_checkout = Path(__file__).parents[2] / "grammar" / "tensorql.lark"
    text = (shipped if shipped.exists() else in_checkout).read_text("utf-8")
    # The tables are a pickle, so they go only where bytecode goes, never in a shared folder.
    return parser_of(text, Path(__file__).with_name("__pycache__"))


def parser_of(text: str, cache_folder: Path) -> lark.Lark:
    key = zlib.crc32(f"{text}{_OPTIONS}{lark.__version__}".encode())
    tables = cache_folder / f"grammar.{key:08x}.tables"
    with suppress(Exception), tables.open("rb") as saved:
        return lark.Lark.load(saved)
    parser = lark.Lark(text, **_OPTIONS)
    with suppress(OSError, TensorQLError), replacing(str(tables)) as draft, open(draft, "wb") as file:
        parser.save(file)
    return parser


@cache
def keywords() -> dict[str, str]:
    """Each keyword, by the name of its terminal."""
    spelled = {terminal.name: terminal.name.lstrip("_").lower() for terminal in grammar().terminals}
    return {
        name: word
        for name, word in spelled.items()
        if grammar().get_terminal(name).pattern.value == rf"{word}\b"
    }
