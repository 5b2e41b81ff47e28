"""Tell an earlier report, which may be written over, from a user's own file. Only the content counts."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Sequence

from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.core.units import KIB
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.relational.columns import AGGREGATES, split_side

MARK = "Report by TensorQL"
"""This stands in the metadata of pictures and Parquet files."""

_LOOKED_AT = 64 * KIB
_MARKED_FORMATS = (b"\x89PNG", b"<?xml", b"PAR1")
_STARTS = (
    r'<!doctype html>\n.{0,600}<link rel="icon" href="data:,"><title>',
    r"<\?xml [^>]*>\n<testsuites ",
    r'\{"statement": "\w+", "columns": \[',
    r"✅ \*\*PASS\*\* |❌ \*\*FAIL\*\* |### (PASSED|FAILED|ERROR): ",
    r"```text\n.*\ntasks: [0-9,]+ on ",
    r"[^\n]*\b(ingested|exported|is intact:|names) [0-9,]+ (tensor|row)",
    r"\s*\Z",
)
_REPORT_START = re.compile("|".join(_STARTS), re.DOTALL)
_MARKDOWN_HEADER = re.compile(r"(?:\*\*.*\*\*\n\n)?(?:<details>.*\n\n)?\| (.*) \|\n\| ---")
_VERB_COLUMNS = """
    status index value count abs_err lo hi row col cause detail fix residual exception plan statement
    watchpoint_id condition parameter hit actual_value error_code description extra tensors blocks codec
    created source path format removed in_use
"""
_LEAST_COLUMNS = 3  # A user's own table may well have two such as `step` and `value`.
_ROW_HEADINGS = {"name", "count", "status", "statement", "path", "removed"}
"""Every table with default columns has one of these."""


def is_report(path: str, selected: Collection[str]) -> bool:
    """`selected` are the headings that the script in hand gives its columns. An empty file counts too."""
    try:
        with open(path, "rb") as file:
            head = file.read(_LOOKED_AT)
            file.seek(max(0, file.seek(0, 2) - _LOOKED_AT))
            tail = file.read()
    except OSError:
        return False
    if head.startswith(_MARKED_FORMATS) and MARK.encode() in head + tail:
        return True
    text = head.decode(errors="replace")
    return _REPORT_START.match(text) is not None or _are_own(_headings(text), selected)


def _headings(text: str) -> list[str]:
    """Return the headings of a table in Markdown or CSV, which have no place for a mark."""
    if header := _MARKDOWN_HEADER.match(text):
        return header[1].replace("`", "").split(" | ")
    return next(csv.reader(text.splitlines()[:1]))


def _are_own(headings: Sequence[str], selected: Collection[str]) -> bool:
    chosen = {_words(heading) for heading in (*selected, "error")}
    others = [words for words in map(_words, headings) if words not in chosen]
    if not others:
        return bool(headings)
    known = {*CATALOG_COLUMNS, *DIFF_METRICS, *STATS_METRICS, *AGGREGATES, *_VERB_COLUMNS.split()}
    are_known = all(words and known.issuperset(split_side(word)[1] for word in words) for words in others)
    return are_known and len(headings) >= _LEAST_COLUMNS and not _ROW_HEADINGS.isdisjoint(headings)


def _words(heading: str) -> tuple[str, ...]:
    """Leave out the numbers and signs, which each format escapes in its own way."""
    plain = re.sub(r"</?code>|&#[0-9]+;", lambda found: "_" if found[0] == "&#95;" else " ", heading)
    return tuple(re.findall(r"\b[^\W\d]\w*", plain))
