"""Some text stands for a file or a part of one, and can tell more about it when a gate asks.

Each class is a `str`, so a reader that knows no more than a reason or a digest just gives that. The rest is
found out on demand, since most statements never ask and the files can be large.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, Self

PlainValue = bool | int | float | complex | str | None

NEEDED_TO_LOAD = "it is absent, and the library cannot load the folder without it"
"""This is why a shard index, or the usual weights file of a model folder, is among the unread parts."""


class _Annotated(str):
    def __reduce__(self) -> tuple[Any, ...]:
        """Only the text travels to a worker, which has no use for the rest."""
        return str, (str(self),)


class UnreadPart(_Annotated):
    """A `UnreadPart` is the reason why a part was not read."""

    digest: Callable[[], str | None]
    """`digest` gives text that is equal only for the same bytes, or None if they are out of reach."""
    damage: Callable[[], str | None]
    """`damage` says what is wrong with the part, or gives None if it looks sound."""

    def __new__(
        cls,
        reason: str,
        digest: Callable[[], str | None] = lambda: None,
        damage: Callable[[], str | None] = lambda: None,
    ) -> Self:
        part = super().__new__(cls, reason)
        part.digest = cache(digest)
        part.damage = cache(damage)
        return part

    @classmethod
    def damaged(cls, reason: str) -> Self:
        return cls(reason, damage=lambda: reason)

    @classmethod
    def of(cls, reason: str) -> Self:
        """Wrap any reason in `Snapshot.unread`. Nothing more is known of one that is plain text."""
        return reason if isinstance(reason, cls) else cls(reason)


class Tokens(NamedTuple):
    size: int
    added: Mapping[str, int]
    """`added` gives the id of each special or added token."""


class FileDigest(_Annotated):
    """A `FileDigest` is the digest of a file whose content can be spelled in several ways, such as a
    tokenizer's.
    """

    content: Callable[[], Mapping[str, PlainValue]]
    """`content` gives what the file says, which does not depend on the spelling."""
    tokens: Callable[[], Tokens | None]

    def __new__(
        cls,
        digest: str,
        content: Callable[[], Mapping[str, PlainValue]],
        tokens: Callable[[], Tokens | None] = lambda: None,
    ) -> Self:
        text = super().__new__(cls, digest)
        text.content = cache(content)
        text.tokens = cache(tokens)
        return text
