"""The grammar as a parser. Its tables take a third of a small query to build, so they are kept."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import lark


@cache
def grammar() -> lark.Lark:
    shipped = Path(__file__).with_name("tensorql.lark")
    in_checkout = Path(__file__).parents[2] / "grammar" / "tensorql.lark"
    return lark.Lark(
        (shipped if shipped.exists() else in_checkout).read_text("utf-8"),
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
    """Each keyword, by the name of its terminal."""
    spelled = {terminal.name: terminal.name.lstrip("_").lower() for terminal in grammar().terminals}
    return {
        name: word
        for name, word in spelled.items()
        if grammar().get_terminal(name).pattern.value == rf"{word}\b"
    }
