"""Draw rows in aligned columns that fit the screen."""

from __future__ import annotations

import re
from itertools import zip_longest

from tensorql.answer.answer import Table
from tensorql.answer.cells import ABSENT, column_cells, is_numeric
from tensorql.core.errors import printable
from tensorql.core.records import dataclass
from tensorql.output.text.names import shortened
from tensorql.output.text.screen import STATUS_STYLES, Screen, padded, width_of, wrapped

_GAP = "  "
_COMFORTABLE_TEXT = 30
_NARROWEST_TEXT = 16
_FIRST_TO_HIDE = ("dtype", "mean_abs", "rmse", "graph", "zero_pct", "n_inf", "n_nan", "shape", "cosine")
_LAST_TO_HIDE = ("status", "run", "step", "rank", "index")


@dataclass
class _Column:
    title: str
    cells: list[str]
    numeric: bool
    width: int

    def narrowed(self, limit: int) -> int:
        return self.width if self.numeric else min(self.width, max(limit, width_of(self.title)))


def draw_table(table: Table, screen: Screen, query: str = "") -> list[str]:
    """Where the screen is too narrow, long text is cut and columns that `query` does not name are hidden."""
    columns = []
    for key, values in table.items():
        title = printable(key)
        cells = column_cells(key, values)
        measure = len if "".join(cells).isascii() else width_of
        width = max(map(measure, cells), default=0)
        columns.append(_Column(title, cells, is_numeric(values), max(width, width_of(title))))
    hidden: list[str] = []
    if screen.width is not None:
        hidden = _hide_columns(columns, screen.width, query)
        _narrow_text(columns, screen.width)
    titles = [padded(column.title, column.width, column.numeric) for column in columns]
    lines = [
        screen.paint(_GAP.join(titles).rstrip(), "bold"),
        screen.paint(_GAP.join("─" * column.width for column in columns), "dim"),
    ]
    for row in zip(*(_drawn_cells(column, screen) for column in columns)):
        line = _GAP.join(row)
        if "\n" not in line:
            lines.append(line.rstrip())
            continue
        for parts in zip_longest(*(text.split("\n") for text in row)):
            filled = (part or " " * column.width for part, column in zip(parts, columns))
            lines.append(_GAP.join(filled).rstrip())
    if hidden:
        note = f"too narrow for {', '.join(hidden)}; 'select' picks columns"
        lines += [screen.paint(line, "dim") for line in screen.wrap(note)]
    return lines


def _total(columns: list[_Column], text_limit: int) -> int:
    return sum(column.narrowed(text_limit) for column in columns) + len(_GAP) * (len(columns) - 1)


def _hide_columns(columns: list[_Column], width: int, query: str) -> list[str]:
    asked = set(re.findall(r"\w+", query.lower()))
    titles = [column.title for column in columns]

    def is_wanted(column: _Column) -> bool:
        if column.title in ("n_nan", "n_inf") and set(column.cells) != {"0"}:
            return True
        return column.title in _LAST_TO_HIDE or asked.issuperset(re.findall(r"\w+", column.title.lower()))

    def worth(column: _Column) -> tuple[bool, int]:
        if column.title in _FIRST_TO_HIDE and not is_wanted(column):
            return False, _FIRST_TO_HIDE.index(column.title)
        return is_wanted(column), len(_FIRST_TO_HIDE) + len(titles) - titles.index(column.title)

    for column in sorted((column for column in columns[1:] if column.title != "name"), key=worth):
        is_spare = column.title in _FIRST_TO_HIDE and not is_wanted(column)
        if _total(columns, _COMFORTABLE_TEXT if is_spare else _NARROWEST_TEXT) <= width:
            break
        columns.remove(column)
    shown = {column.title for column in columns}
    return [title for title in titles if title not in shown]


def _narrow_text(columns: list[_Column], width: int) -> None:
    limit = next((limit for limit in range(width, 8, -1) if _total(columns, limit) <= width), 8)
    for column in columns:
        if column.narrowed(limit) == column.width:
            continue
        column.width = column.narrowed(limit)
        if column.title != "name" and any(" " in text for text in column.cells):
            column.cells = ["\n".join(wrapped(text, column.width)) for text in column.cells]
        else:
            column.cells = shortened(column.cells, column.width)


def _drawn_cells(column: _Column, screen: Screen) -> list[str]:
    width = column.width
    whole = "".join(column.cells)
    if whole.isascii() and "\n" not in whole:
        justify = str.rjust if column.numeric else str.ljust
        drawn = [justify(text, width) for text in column.cells]
    else:
        drawn = [
            "\n".join(padded(line, width, column.numeric) for line in text.split("\n"))
            for text in column.cells
        ]
    if not screen.color:
        return drawn
    styles = STATUS_STYLES if column.title == "status" else {ABSENT: "dim"}
    return [screen.paint(shown, styles.get(text)) for shown, text in zip(drawn, column.cells)]
