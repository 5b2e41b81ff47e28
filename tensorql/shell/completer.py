"""This completes the word or string under the cursor."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from tensorql.answer.cells import cell
from tensorql.core.catalog import COORDINATES
from tensorql.core.dtypes import DTYPES
from tensorql.core.errors import TensorQLError
from tensorql.execution.session import Session
from tensorql.language.completion import Expectation, expected
from tensorql.language.parser import parse
from tensorql.planner.filter import ALLOWABLE
from tensorql.shell import manual
from tensorql.shell.help import TOPICS
from tensorql.shell.vocabulary import glossary, registry

_MOST = 300
_HELP = re.compile(r"\s*help\s+(\w*)", re.IGNORECASE)
_QUOTED_ROLES = ("path", "tensor", "status", "dtype")
_GLOSSARY_OF = {
    "column": "columns",
    "option": "options",
    "condition": "watchpoints",
    "function": "functions",
    "setting": "settings",
    "status": "statuses",
}
_FIXED = {
    "allowance": ALLOWABLE,
    "split option": ("sizes", "groups"),
    "coordinate": COORDINATES,
    "listing": ("snapshots", "metrics", "formats", "settings"),
    "dtype": tuple(dtype.name for dtype in DTYPES if dtype.numeric),
}


class StatementCompleter(Completer):
    def __init__(self, state: Session) -> None:
        self._state = state
        self.forget()

    def forget(self) -> None:
        """Call after each statement, which may have changed the snapshots."""
        self._snapshots: list[str] | None = None
        self._tensors: dict[str, dict[str, str]] = {}

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        if asked := _HELP.fullmatch(text):
            typed = asked[1].lower()
            yield from (Completion(topic, -len(typed)) for topic in TOPICS if topic.startswith(typed))
            return
        wanted = expected(text)
        if not (wanted.partial or wanted.quote or complete_event.completion_requested):
            return
        is_closed = bool(wanted.quote) and document.text_after_cursor.startswith(wanted.quote)
        typed = len(_spelled(wanted.partial, wanted.quote, close=False))
        for word, meaning in islice(_matching(self._names(wanted), wanted.partial), _MOST):
            quote = wanted.quote or ("'" if wanted.role in _QUOTED_ROLES else "")
            quote = quote or ("" if word.isidentifier() else "`")
            spelling = _spelled(word, quote, close=not is_closed and meaning != "folder")
            yield Completion(spelling, -typed, word, meaning)
        entries = {**manual.STATEMENTS, **manual.CLAUSES, **manual.OTHER_TOPICS}
        words = list(wanted.keywords)
        if text.strip() == wanted.partial:
            words += ["help", "quit"]
        for word in words:
            if word.startswith(wanted.partial.lower()):
                yield Completion(
                    word, -typed, display_meta=entries[word].description if word in entries else ""
                )

    def _names(self, wanted: Expectation) -> Mapping[str, str]:
        role = wanted.role
        try:
            if role == "snapshot":
                self._snapshots = self._state.names() if self._snapshots is None else self._snapshots
                return dict.fromkeys(self._snapshots, "snapshot")
            if role in ("result", "source"):
                results = dict.fromkeys(self._state.binder().result_names(), "result")
                return (
                    results if role == "result" else results | dict.fromkeys(self._state.names(), "snapshot")
                )
            if role == "tensor":
                return {k: v for text in wanted.snapshots for k, v in self._tensors_of(text).items()}
            if role == "path":
                return _paths(wanted.partial)
        except (TensorQLError, OSError, ValueError):
            return {}  # Running the statement will say what is wrong.
        if role == "metric":
            return _columns(wanted.verb)
        if role == "condition parameter":
            condition = registry("watchpoints").get(wanted.callee)
            return dict.fromkeys(condition.parameters if condition else (), "")
        if role in _GLOSSARY_OF:
            return glossary(_GLOSSARY_OF[role])
        return dict.fromkeys(_FIXED.get(role or "", ()), "")

    def _tensors_of(self, snapshot: str) -> dict[str, str]:
        if snapshot not in self._tensors:
            catalog = (
                self._state.binder().snapshot(parse(f"list {snapshot}")[0].snapshots[0]).snapshot.catalog
            )
            shapes = {shape: cell(shape) for shape in set(catalog.shape.tolist())}
            order = catalog.default_order
            self._tensors[snapshot] = dict(
                zip(catalog.name[order], map(shapes.__getitem__, catalog.shape[order]))
            )
        return self._tensors[snapshot]


def _matching(names: Mapping[str, str], partial: str) -> Iterator[tuple[str, str]]:
    """Yield the names that start with `partial` or, if there are none, those that hold it anywhere."""
    typed = partial.lower()
    found = [name for name in names if name.lower().startswith(typed)]
    if not found and len(typed) > 2:
        found = [name for name in names if typed in name.lower()]
    return ((name, names[name]) for name in found if name.isprintable())


def _spelled(text: str, quote: str, close: bool) -> str:
    return quote + text.replace(quote, quote * 2) + quote * close if quote else text


def _columns(verb: str) -> dict[str, str]:
    statistics = glossary("statistics")
    if verb in ("from", "select"):  # Any statement may have made the rows.
        return {**statistics, **_columns("diff")}
    if verb in ("list", "stats"):
        return {**(statistics if verb == "stats" else {}), **glossary("columns")}
    sided = {f"{side}_{word}": text for side in ("ref", "act") for word, text in statistics.items()}
    return {"status": "see 'help statuses'", **glossary("metrics"), **glossary("columns"), **sided}


def _paths(partial: str) -> dict[str, str]:
    folder = partial[: partial.rfind("/") + 1]
    start = partial[partial.rfind("/") + 1 :]
    with os.scandir(os.path.expanduser(folder) or ".") as entries:
        shown = [entry for entry in entries if not entry.name.startswith(".") or start.startswith(".")]
    found = [
        (f"{folder}{entry.name}/", "folder") if entry.is_dir() else (folder + entry.name, "")
        for entry in shown
    ]
    return dict(sorted(found))
