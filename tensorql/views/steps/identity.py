"""A view's identity stays small, even if each view of a chain names the one before several times."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from weakref import WeakValueDictionary

from tensorql.core.snapshot import Snapshot


class _Derivation:
    """This stands for some steps on some snapshots.

    Equal ones are one object, and so are quick to compare.
    """


_DERIVATIONS: WeakValueDictionary[Hashable, _Derivation] = WeakValueDictionary()


def view_identity(parents: Sequence[Snapshot], steps: Hashable) -> Hashable | None:
    """It starts with that of the first parent, and holds every part of the others, such as their files."""
    identities = tuple(parent.identity for parent in parents)
    if None in identities:
        return None
    derivation = _DERIVATIONS.setdefault((identities, steps), _Derivation())
    return identities[0], tuple(dict.fromkeys(_parts(identities[1:]))), derivation


def _parts(identity: Hashable) -> Iterator[Hashable]:
    pending = [identity]
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending.extend(part)
        elif not isinstance(part, _Derivation):
            yield part
