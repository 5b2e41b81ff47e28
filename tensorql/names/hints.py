"""When a name or a pattern matches nothing, these hints suggest what was meant."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches

from tensorql.core.catalog import Catalog
from tensorql.core.errors import did_you_mean, some_of

MAX_SUGGESTED_FROM = 10_000
_LEAST_SIMILARITY = 0.3
_LONGEST_COMPARED = 200


def nearest_name_hints(pattern: str, names: Sequence[str]) -> list[str]:
    """A pattern with wildcards is no misspelling of any one name, so a mere likeness will do."""
    if hints := did_you_mean(pattern, names):
        return hints
    if nearest := get_close_matches(pattern[:_LONGEST_COMPARED], names, n=1, cutoff=_LEAST_SIMILARITY):
        return [f"the nearest name is '{nearest[0]}'"]
    return [f"the snapshot has {some_of(names) or 'none'}"]


def name_hints(name: str, catalog: Catalog) -> list[str]:
    return did_you_mean(name, catalog.name[:MAX_SUGGESTED_FROM].tolist())
