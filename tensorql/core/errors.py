"""Users see one error type, `TensorQLError`. The helpers here word its messages."""

from __future__ import annotations

import difflib
import importlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Any

from tensorql.core.records import dataclass
from tensorql.core.secrets import secret_ranges, without_secrets
from tensorql.core.url_secrets import without_ranges

_EXCERPT_WIDTH = 100
_LONGEST_URL = 4096
_AFTER_SCHEME = re.compile(r"(?<=://)[^'@]+(?=')")


@dataclass(frozen=True)
class Span:
    """A `Span` is a range of characters in a script."""

    script: str = field(repr=False)
    start: int
    end: int
    origin: str | None = None

    @property
    def text(self) -> str:
        return self.script[self.start : self.end]

    def underlined(self) -> list[str]:
        line_start = self.script.rfind("\n", 0, self.start) + 1
        whole = self.script[line_start:].partition("\n")[0]
        secrets = secret_ranges(whole)  # They go before the line is cut, which could leave half a URL.
        line = without_ranges(whole, secrets)
        column = _moved(self.start - line_start, secrets)
        length = _moved(self.end - line_start, secrets) - column
        cut = max(0, column - _EXCERPT_WIDTH // 2) if len(line) > _EXCERPT_WIDTH else 0
        excerpt = "".join(c if c.isprintable() else " " for c in line[cut : cut + _EXCERPT_WIDTH])
        width = max(1, min(length, len(excerpt) - (column - cut)))
        number = str(self.script.count("\n", 0, self.start) + 1)
        place = [f"  --> {self.origin}:{number}:{self.start - line_start + 1}"] if self.origin else []
        marks = " " * (column - cut) + "^" * width
        return [*place, f"  {number} | {excerpt.rstrip()}", f"  {' ' * len(number)} | {marks}"]


def _moved(place: int, removed: Sequence[tuple[int, int]]) -> int:
    return place - sum(min(end, place) - start for start, end in removed if start < place)


class TensorQLError(Exception):
    """A `TensorQLError` is any error that a user can cause: a bad query, a bad file, a damaged store.

    It holds no secret.
    """

    def __init__(self, message: str, span: Span | None = None, hints: Sequence[str] = ()) -> None:
        self.message = _shown(message, span)
        super().__init__(self.message)
        self.span = span
        self.hints = tuple(hints)
        _redact_causes(sys.exception())

    @property
    def hints(self) -> tuple[str, ...]:
        return self._hints

    @hints.setter
    def hints(self, hints: tuple[str, ...]) -> None:
        self._hints = tuple(_shown(hint, self.span) for hint in hints)

    def __str__(self) -> str:
        excerpt = self.span.underlined() if self.span else []
        hints = [f"  hint: {printable(hint)}" for hint in self.hints]
        return "\n".join([printable(self.message), *excerpt, *hints])


def _shown(text: str, span: Span | None) -> str:
    """Text may quote a URL of the script up to the middle of its password, which then looks like a host."""
    if span is not None and "://" in text:
        near = span.script[max(0, span.start - _LONGEST_URL) : span.start + _LONGEST_URL]
        logins = [near[start:end] for start, end in secret_ranges(near) if near[end - 1] == "@"]

        def without_login(quoted: re.Match[str]) -> str:
            return "" if any(login.startswith(quoted[0]) for login in logins) else quoted[0]

        text = _AFTER_SCHEME.sub(without_login, text)
    return without_secrets(text)


def _redact_causes(error: BaseException | None) -> None:
    """A traceback also prints the error that TensorQL was handling, which may come from any library."""
    catcher = error and error.__traceback__
    if not catcher or not catcher.tb_frame.f_globals.get("__name__", "").startswith("tensorql."):
        return  # It is the caller's own.
    seen: set[int] = set()
    while error is not None and not isinstance(error, TensorQLError) and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(without_secrets(part) if type(part) is str else part for part in error.args)
        if isinstance(error, OSError) and isinstance(error.filename, str):
            error.filename = without_secrets(error.filename)
        error = error.__cause__ or error.__context__


def printable(text: str) -> str:
    """Return `text` with control characters spelled out, so that a tensor's name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def did_you_mean(word: str, known: Iterable[str]) -> list[str]:
    """Return a hint that names the known word of which this is a misspelling or a part, or no hint."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    typed = word.lower()[:200]
    matches = [match for match in difflib.get_close_matches(typed, by_lower, n=5) if _is_slip(typed, match)]
    return [f"did you mean '{by_lower[match]}'?" for match in matches[:1]]


def _is_slip(typed: str, known: str) -> bool:
    """Merely similar is not enough: `plot` is no slip for `export`, nor `effective_rank` for `ref_rank`."""
    if sorted(typed) == sorted(known) or (len(typed) > 2 and known.startswith(typed)):
        return True
    if known.endswith((f".{typed}", f"_{typed}")) or typed.endswith(f".{known}"):
        return True
    edits = difflib.SequenceMatcher(None, typed, known).get_opcodes()
    cost = sum(max(end - start, to - at) for tag, start, end, at, to in edits if tag != "equal")
    allowed = min(len(typed), len(known)) // 4
    if len(typed) > 5 and typed[:3] == known[:3]:
        allowed += 1
    return cost <= max(1, allowed)


def some_of(names: Sequence[str], shown: int = 3) -> str:
    """Return the first few names, for a message."""
    listed = ", ".join(f"'{name}'" for name in names[:shown])
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown:,} more"


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TensorQLError(
            f"{purpose} needs the '{module.partition('.')[0]}' package",
            hints=[f"install the '{extra}' extra: pip install 'tensorql[{extra}]'"],
        ) from error


@contextmanager
def located(span: Span | None) -> Iterator[None]:
    """Point errors that have no place in the script at `span`."""
    try:
        yield
    except TensorQLError as error:
        error.span = error.span or span
        raise


@contextmanager
def os_errors(action: str) -> Iterator[None]:
    """Turn an `OSError` into "cannot `action`: reason"."""
    try:
        yield
    except OSError as error:
        raise TensorQLError(f"cannot {action}: {error.strerror or error}") from error
