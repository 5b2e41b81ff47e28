"""The values of `peek` are laid out as an array."""

from __future__ import annotations

from itertools import product
from math import prod

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell, exact
from tensorql.output.text.screen import Screen

_GAP = "  "


def is_array(answer: Answer) -> bool:
    """It is no array once clauses have picked among the rows or columns, or shuffled them."""
    peeked = answer.summary.peeked
    if (
        answer.statement != "peek"
        or peeked is None
        or list(answer.table) != ["name", "index", "value"]
        or not answer.n_rows
    ):
        return False
    indexes = answer.table["index"]
    axes = [dict.fromkeys(positions) for positions in zip(*indexes)]
    return answer.n_rows == prod(peeked.shape) and list(map(list, product(*axes))) == indexes


def draw_array(answer: Answer, screen: Screen) -> list[str]:
    indexes = answer.table["index"]
    peeked = answer.summary.peeked
    assert peeked is not None
    shape = peeked.shape
    spell = exact if screen.width is None or answer.n_rows == 1 else "{:.6g}".format
    texts = [cell(value, spell) for value in answer.table["value"]]
    name = cell(answer.table["name"][0])
    if len(texts) == 1:
        return screen.wrap(f"{name}{cell(indexes[0]) if indexes[0] else ''} = {texts[0]}")
    length = next(size for size in reversed(shape) if size > 1)
    axis = next(at for at, (first, second) in enumerate(zip(*indexes[:2])) if first != second)
    headings = [str(index[axis]) for index in indexes[:length]]
    labels = [cell([*index[:axis], ":", *index[axis + 1 :]]) for index in indexes[::length]]
    rows = [texts[start : start + length] for start in range(0, len(texts), length)]
    size = max(map(len, texts + headings))
    margin = max(map(len, labels))
    fitting = length if screen.width is None else max(1, (screen.width - margin) // (size + len(_GAP)))

    def line(label: str, cells: list[str]) -> str:
        return screen.paint(label.ljust(margin), "dim") + "".join(_GAP + text.rjust(size) for text in cells)

    title = "  ".join(filter(None, [name, peeked.dtype, cell(shape)]))
    lines = [screen.paint(part, "bold") for part in screen.wrap(title)]
    for start in range(0, length, fitting):  # Wide arrays go on below, in bands of columns.
        band = slice(start, start + fitting)
        heading_line = "".join(_GAP + heading.rjust(size) for heading in headings[band])
        lines.append(screen.paint(" " * margin + heading_line, "dim"))
        lines += [line(label, row[band]) for label, row in zip(labels, rows)]
    return lines
