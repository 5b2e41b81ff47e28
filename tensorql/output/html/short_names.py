"""A title calls each side by as little of its path as tells it from the others."""

from __future__ import annotations

import re
from collections.abc import Iterable

_IN_HUB_CACHE = re.compile(r".*/(?:models|datasets)--([^/]+)/snapshots/([0-9a-f]{40})(/.*)?", re.DOTALL)
_IN_A_ROLE = re.compile(r"the \w+ \((.*)\)", re.DOTALL)
_LONGEST_KEPT = 40


def with_short_paths(title: str, names: Iterable[str]) -> str:
    """Shorten these names where the title has them. One may have its role around it: `the port (PATH)`."""
    paths = {role[1] if (role := _IN_A_ROLE.fullmatch(name)) else name for name in names}
    forms = {path: _forms(path) for path in paths if path}

    def shortest(path: re.Match[str]) -> str:
        taken = {form for other, theirs in forms.items() if other != path[0] for form in theirs}
        return next((form for form in forms[path[0]] if form not in taken), path[0])

    longest_first = sorted(forms, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), shortest, title) if forms else title


def _forms(path: str) -> list[str]:
    """Return the ways to call a path, from the shortest on."""
    if cached := _IN_HUB_CACHE.fullmatch(path):
        model = cached[1].replace("--", "/")
        file = (cached[3] or "").rstrip("/")
        return [model + file, f"{model}@{cached[2][:7]}{file}"]
    if len(path) <= _LONGEST_KEPT:
        return [path]
    steps = path.rstrip("/").split("/")
    # A file's own name is often only `model.safetensors`, so its folder stays.
    return ["…/" + "/".join(steps[-count:]) for count in range(2, len(steps))]
