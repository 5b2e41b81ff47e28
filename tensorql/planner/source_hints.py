"""Give hints for a path that looks like a series, yet has no placeholder."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from tensorql.core.catalog import Catalog
from tensorql.core.errors import TensorQLError
from tensorql.core.resources import Resources
from tensorql.io.location import locate
from tensorql.language.values import quoted

_NUMBER = re.compile(r"[0-9]+")
_OF_A_STEP = re.compile(r"[^.]*(ckpt|checkpoint|step|epoch|iter)[-_=]?[0-9]", re.IGNORECASE)
_OF_A_RANK = re.compile(r"(rank|gpu|device|worker|proc|tp|dp)[-_]?$", re.IGNORECASE)


def series_hints(path: str, resources: Resources) -> list[str]:
    """Return hints for `ckpt-*.pt`, or for a folder of numbered checkpoints."""
    with suppress(TensorQLError):
        if "*" in path:
            pattern = _for_wildcards(path, resources)
        else:
            names = [name for name in locate(path, resources).entries() if not name.startswith(".")]
            numbered = _numbered(names)
            pattern = posixpath.join(path, numbered) if numbered else ""
        if pattern:
            return [f"to read them as a series, write {quoted(pattern)}"]
    return []


def series_warnings(path: str, catalog: Catalog, resources: Resources) -> list[str]:
    """A trainer's folder opens as one snapshot, with `checkpoint-500.` before each name."""
    if not any(_OF_A_STEP.match(name) for name in (*catalog.name[:1], *catalog.name[-1:])):
        return []
    return [
        f"the folder's checkpoints are read as one snapshot; {hint}" for hint in series_hints(path, resources)
    ]


def _for_wildcards(path: str, resources: Resources) -> str:
    """Each part with a `*` is told by the names beside the first one that it matches."""
    parts = path.split("/")
    example = path.split("/")
    for at, part in enumerate(parts):
        if "*" not in part:
            continue
        folder = "/".join(example[:at]) or ("/" if at else ".")
        names = sorted(fnmatch.filter(locate(folder, resources).entries(), part))
        if not (names := [name for name in names if not name.startswith(".")]):
            return ""
        numbered = _numbered(names, every=True)
        example[at] = names[0]
        if numbered is None or any(key in "/".join(parts[:at]) for key in re.findall(r"\{\w+\}", numbered)):
            numbered = part.replace("*", "{run}")
        parts[at] = numbered
    pattern = "/".join(parts)
    return pattern if pattern.count("{run}") < 2 else ""


def _numbered(names: Sequence[str], every: bool = False) -> str | None:
    """Return the name that most of them share, with a placeholder for each number that varies."""
    shapes = Counter(tuple(_NUMBER.split(name)) for name in names)
    texts, count = shapes.most_common(1)[0] if shapes else ((), 0)
    if count < 2 or (every and count < len(names)) or "-of-" in texts:  # Those are one model's shards.
        return None
    numbers = zip(*(_NUMBER.findall(name) for name in names if tuple(_NUMBER.split(name)) == texts))
    pattern = ""
    for text, found in zip(texts, numbers):
        key = "{rank}" if _OF_A_RANK.search(text) else "{step}"
        if len(set(found)) > 1 and key in pattern:
            return None
        pattern += text + (key if len(set(found)) > 1 else found[0])
    return pattern + texts[-1]
