"""This module decides which paths an export may replace."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from tensorql.core.errors import TensorQLError, os_errors


def check_target(target: str, marker: str | None, inputs: Iterable[str]) -> None:
    """Refuse a real path whose replacement would lose an input, or anything but an earlier export."""
    exists = os.path.lexists(target)
    for path in inputs:
        if not exists and not os.path.isdir(path):
            continue  # If nothing is there yet, only a folder that is read whole can be harmed.
        real = os.path.realpath(path)
        same = exists and os.path.exists(real) and os.path.samefile(real, target)
        if same or _within(real, target) or _within(path, target) or _within(target, real):
            raise TensorQLError(f"exporting to '{target}' would change '{path}', which must stay as it is")
    if not exists or (marker is None and os.path.isfile(target)):
        return
    if marker is None or not os.path.isdir(target):
        raise TensorQLError(f"'{target}' exists and is not a {'file' if marker is None else 'folder'}")
    with os_errors(f"list '{target}'"):
        if os.listdir(target) and not _untouched_export(target, os.path.join(target, marker)):
            hint = "choose another path, or remove the folder first"
            raise TensorQLError(f"the folder '{target}' holds files that export did not write", hints=[hint])


def _within(inner: str, outer: str) -> bool:
    return inner.startswith(outer.rstrip("/") + "/")


def _untouched_export(folder: str, marker: str) -> bool:
    if not os.path.isfile(marker):
        return False
    with open(marker, "rb") as file:
        if not re.search(rb'"tensorql": \{"arrays"|^Written by TensorQL', file.read(1000)):
            return False
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    finished = os.lstat(marker).st_ctime_ns
    return all(os.lstat(file).st_ctime_ns <= finished for file in files if not file.endswith("/.DS_Store"))
