"""Help and completion take the words of the language, with their meanings, from the registries."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from tensorql.shell import manual

_REGISTRIES = {
    "columns": ("expr.catalog_columns", "CATALOG_COLUMNS"),
    "metrics": ("aggregations.registry", "DIFF_METRICS"),
    "statistics": ("aggregations.registry", "STATS_METRICS"),
    "options": ("planner.options", "OPTIONS"),
    "watchpoints": ("planner.watchpoints", "CONDITIONS"),
    "functions": ("views.steps.functions", "FUNCTIONS"),
    "causes": ("answer.causes", "CAUSES"),
    "settings": ("planner.settings", "SETTINGS"),
}
GLOSSARIES = ("clauses", "statuses", *_REGISTRIES, "formats")


def registry(name: str) -> Mapping[str, Any]:
    module, attribute = _REGISTRIES[name]
    return getattr(import_module(f"tensorql.{module}"), attribute)  # type: ignore[no-any-return]


@cache
def glossary(name: str) -> dict[str, str]:
    """Return one of `GLOSSARIES`, which has each word with its description."""
    if name == "statuses":
        return manual.STATUS_MEANINGS
    if name == "formats":
        from tensorql.formats.registry import formats

        return {found.name: found.description for found in formats()}
    records = manual.CLAUSES if name == "clauses" else registry(name)
    return {word: record.description for word, record in records.items()}
