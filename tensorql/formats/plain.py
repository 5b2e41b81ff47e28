"""Plain values are the numbers, booleans and text that a source holds beside its tensors."""

from __future__ import annotations

import cmath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from itertools import count, islice
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from tensorql.core.catalog import MAX_TENSORS
from tensorql.core.errors import TensorQLError
from tensorql.core.parts import PlainValue, UnreadPart
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.core.units import KIB, MIB, counted
from tensorql.formats.nested import Children, dotted, leaves
from tensorql.io.limits import parse_json
from tensorql.io.region import Region

MAX_VALUES = 1_000_000
MAX_LISTED = 1024
"""A longer list is one value, its digest. Its first NaNs and infinities are values too."""
MAX_TEXT = 64 * KIB
MAX_DOCUMENT_BYTES = 16 * MIB
_SCALARS = bool | int | float | complex | str | None
_DIGEST = re.compile(r"[0-9,]+ \w+, xxh3 [0-9a-f]{32}")


@dataclass(frozen=True)
class Skipped:
    """A `Skipped` is a leaf that is to be named as unread."""

    reason: str


class Abridged(str):
    """`Abridged` is the digest of a long text.

    It is compared and shown, and only an export needs the text.
    """

    whole: str


def is_digest(text: str) -> bool:
    """Tell whether a plain value only stands for a file, a long list or a long text."""
    return _DIGEST.fullmatch(text) is not None


def containers(value: Any) -> Iterable[tuple[object, Any]] | None:
    """Return the keys and values inside a container that JSON or numpy makes."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char in "gG":
        value = value.astype(complex if value.dtype.char == "G" else float)  # Python has no long double.
    if isinstance(value, Mapping):
        return ((str(key), child) for key, child in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return [(None, value.tolist())]
    return listed(value) if isinstance(value, list | tuple) else None


def listed(items: Sequence[Any]) -> Iterable[tuple[object, Any]]:
    if len(items) <= MAX_LISTED or not all(isinstance(item, _SCALARS) for item in items):
        return enumerate(items)
    digest = xxh3_128_hexdigest(ascii([_bounded(item) for item in items]).encode())
    broken = (pair for pair in enumerate(items) if _is_broken(pair[1]))
    return [(None, f"{len(items):,} values, xxh3 {digest}"), *islice(broken, MAX_LISTED)]


def digest_of(region: Region) -> str:
    """Return text that stands for some bytes, and is equal only if they are."""
    digest = xxh3_128()
    for start in range(0, region.size, 4 * MIB):
        digest.update(region.part(start, region.size - start).head(4 * MIB))
    return f"{counted(region.size, 'byte')}, xxh3 {digest.hexdigest()}"


@dataclass
class PlainValues:
    """`PlainValues` collects a source's plain values, and names what is neither those nor tensors."""

    values: dict[str, PlainValue] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    opaque: dict[str, bytes] = field(default_factory=dict)
    """`opaque` holds the unread parts that are bytes, for a reader that can make more of them."""

    def add(self, name: str | None, root: object, children: Children = containers) -> None:
        """Add every leaf of `root`, under `name`. What goes past a limit is named, and is no error."""
        try:
            for path, leaf in leaves(root, _remembering(children), MAX_VALUES, folds_repeats=True):
                self._add_leaf(dotted(name, path) or "value", leaf)
        except TensorQLError as error:
            reason = f"it is read only in part, since {error.message}"
            self.unread[name or "plain values"] = UnreadPart.damaged(reason)

    def add_json(self, name: str | None, document: Region, place: str) -> None:
        """Add the values in a JSON file. If it cannot be parsed, `place` is unread."""
        try:
            self.add(name, parse_json(document.read("it", MAX_DOCUMENT_BYTES), "it", last_key_wins=True))
        except TensorQLError as error:
            self.unread[place] = UnreadPart.damaged(error.message)

    def onto(self, snapshot: Snapshot) -> Snapshot:
        return snapshot.with_values(self.values).with_unread(self.unread)

    def _add_leaf(self, name: str, leaf: object) -> None:
        if isinstance(leaf, _SCALARS):
            self.values[next(free for free in _spellings(name) if free not in self.values)] = leaf
        elif isinstance(leaf, Skipped):
            self.unread[name] = leaf.reason
        elif isinstance(leaf, bytes):
            reason = f"it is {counted(len(leaf), 'byte')} of an unknown kind"
            self.unread[name] = UnreadPart(reason, lambda: digest_of(Region.holding(leaf)))
            self.opaque[name] = leaf
        else:
            self.unread[name] = f"it is a {type(leaf).__name__}, which is neither a tensor nor a plain value"


def snapshot_of_tree(root: object, stem: str) -> Snapshot:
    """Make a snapshot of dicts and lists of `Tensor` handles and plain values.

    A bare tensor is called `stem`.
    """
    everything = leaves(root, containers, 4 * MAX_TENSORS)
    tensors = [
        (stem if name is None else name, leaf) for name, leaf in everything if isinstance(leaf, Tensor)
    ]
    found = PlainValues()
    found.add(None, root, lambda value: () if isinstance(value, Tensor) else containers(value))
    return found.onto(Snapshot.of([name for name, _ in tensors], [tensor for _, tensor in tensors]))


def _remembering(children: Children) -> Children:
    """Look into each object, or digest it, only once.

    A pickle can refer to one large object a million times.
    """
    known: dict[int, tuple[object, list[tuple[object, Any]] | None]] = {}

    def inside(value: Any) -> list[tuple[object, Any]] | None:
        if isinstance(value, bool | float | None):
            return None
        if id(value) not in known:
            if (found := children(value)) is None and (simpler := _simplified(value)) is not value:
                found = [(None, simpler)]
            known[id(value)] = value, None if found is None else list(found)
        return known[id(value)][1]

    return inside


def _simplified(leaf: Any) -> Any:
    if isinstance(leaf, bytes):
        return leaf.decode() if _is_text(leaf) else leaf
    return _bounded(leaf)


def _is_text(data: bytes) -> bool:
    return "".join(data.decode(errors="replace").replace("\ufffd", "\0").split()).isprintable()


def _spellings(name: str) -> Iterator[str]:
    """Yield names to try in turn, since keys that are joined with dots can collide."""
    yield name
    for number in count(1):
        if number > MAX_LISTED:
            raise TensorQLError(f"too many values are named '{name}'")
        yield f"{name}@{number}"


def _is_broken(value: object) -> bool:
    return isinstance(value, float | complex) and not cmath.isfinite(value)


def _bounded(value: PlainValue) -> PlainValue:
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        value = hex(value)
    if isinstance(value, str) and len(value) > MAX_TEXT:
        abridged = Abridged(digest_of(Region.holding(value.encode(errors="surrogatepass"))))
        abridged.whole = value
        return abridged
    return value
