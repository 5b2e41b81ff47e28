"""Where the error of a trace is born, for the rows of one comparison."""

from __future__ import annotations

from tensorql.core.snapshot import Snapshot


def replay_mark(snapshot: Snapshot) -> str:
    """Tells the stored snapshot that this is, or is a view of, from any other."""
    identity = snapshot.identity
    while isinstance(identity, tuple) and identity:
        if identity[0] == "stored":
            return str(identity[1])
        identity = identity[0]
    return "unstored"
