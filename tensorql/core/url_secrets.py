"""Find the parts of URLs that may be secret, in any text. A URL need not be well formed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tensorql.core.records import dataclass

Range = tuple[int, int]

# `pathlib` makes one slash of the two, and JSON may escape them.
_SCHEME_END = re.compile(r":(?://|\\/\\/|(?:(?<=http:)|(?<=https:)|(?<=ftp:))/)", re.IGNORECASE)
_SCHEME = re.compile(r"[\w+.:-]*$")
_LONGEST_SCHEME = 64
_CLOSING_QUOTE = r"""(?<!{0}){0}(?=[\s:;,.)|\]\[}}]|$)|\n"""
_ENDS = {quote: re.compile(_CLOSING_QUOTE.format(quote)) for quote in "'\"`"}
_BARE_END = re.compile(r"""\s|['"](?=[\s:;,)|\]}]|$)""")
_SURE_END = re.compile(r"""['"]:?\s|\n""")
_USER = re.compile(r'[^\s/?#"]*@')
_USER_BEFORE_PASSWORD = re.compile(r"""[^\s/:"\[]*:(?![0-9]{1,5}(?:[/?#\s'",;)\\]|[.:]?$|[.:]\s))""")
_QUERY_START = re.compile(r"[?#]")
_S3_VERSION = re.compile(r"\?versionId=[^&#]*")
_NAME_BEFORE_AT = ("hf", "abfs", "abfss", "wasb", "wasbs")  # A repository's or a container's, not a user's.
_BARE_ADDRESS = re.compile(r"""(?<![^\s'"=])[\w.%+-]+:(?!//)[^\s'"@]{1,256}@(?=[\w.-]+:[0-9]{1,5}\b)""")


@dataclass(frozen=True)
class UrlParts:
    """`UrlParts` holds places in the text. A part that is absent is an empty range."""

    user: Range
    """`user` includes any password, and its `@`."""
    query: Range
    """`query` includes any fragment, and its `?` or `#`."""


def urls_in(text: str) -> Iterator[UrlParts]:
    if ":" not in text:
        return
    marks = list(_SCHEME_END.finditer(text))
    limits = [*(mark.start() for mark in marks[1:]), len(text)]
    query_end = 0
    for mark, limit in zip(marks, limits):
        if mark.start() >= query_end:  # A URL inside a query is a part of that query.
            parts = _parts(text, mark, limit)
            query_end = parts.query[1]
            yield parts
    if "@" in text:  # A scheduler's address needs no scheme.
        yield from (UrlParts(address.span(), (0, 0)) for address in _BARE_ADDRESS.finditer(text))


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Return the ranges in order, with no overlaps and none that is empty."""
    result: list[Range] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif start < end:
            result.append((start, end))
    return result


def without_ranges(text: str, ranges: list[Range]) -> str:
    starts = [0, *(end for _, end in ranges)]
    ends = [*(start for start, _ in ranges), len(text)]
    return "".join(text[start:end] for start, end in zip(starts, ends))


def _parts(text: str, mark: re.Match[str], limit: int) -> UrlParts:
    """`limit` is where the next URL starts. A query may run past that, since it can hold a URL."""
    before = text[max(0, mark.start() - _LONGEST_SCHEME) : mark.start()]
    chain = _SCHEME.search(before)
    assert chain is not None
    scheme = chain[0].rpartition(":")[2].lower()
    ending = _ENDS.get(before[: chain.start()][-1:], _BARE_END)
    start = mark.end()
    first_at, user_end = _user_ends(text, start, limit, scheme, ending)
    query = _QUERY_START.search(text, first_at, _end(ending, text, user_end, limit))
    if query is None:
        return UrlParts((start, user_end), (0, 0))
    end = _end(ending, text, max(user_end, query.start()), len(text))
    if scheme.startswith("s3") and _S3_VERSION.fullmatch(text, query.start(), end):
        return UrlParts((start, user_end), (0, 0))  # It says which object is meant, and grants nothing.
    return UrlParts((start, user_end), (query.start(), end))


def _user_ends(text: str, start: int, limit: int, scheme: str, ending: re.Pattern[str]) -> Range:
    """Return the earliest and the latest place at which the host may start.

    A password may hold any character.
    """
    if _USER_BEFORE_PASSWORD.match(text, start, limit):
        first = text.find("@", start, _end(_SURE_END, text, start, limit))
        if first >= 0:
            return first + 1, text.rfind("@", first, _end(ending, text, first, limit)) + 1
    user = None if scheme in _NAME_BEFORE_AT else _USER.match(text, start, limit)
    return (user.end(), user.end()) if user else (start, start)


def _end(ending: re.Pattern[str], text: str, start: int, limit: int) -> int:
    found = ending.search(text, start, limit)
    return found.start() if found else limit
