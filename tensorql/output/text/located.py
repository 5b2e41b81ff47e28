"""Draw the answer of `locate`: each origin with its cause, and the verdict."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.core.errors import printable, some_of
from tensorql.core.units import counted
from tensorql.names.layers import layer_numbers, name_patterns
from tensorql.output.summary import Phrase, located_notes, output_phrase, verdict_phrases
from tensorql.output.text.screen import Screen

_FEWEST_ALIKE = 3
_MOST_SHOWN = 8


class _Origin(NamedTuple):
    row: dict[str, Any]
    pattern: str
    layer: int | None


def draw_located(answer: Answer, screen: Screen) -> list[str]:
    summary = answer.summary
    located = summary.located
    assert located is not None
    phrases = verdict_phrases(answer)
    if summary.verdict == "fault":
        phrases = [(f"fault: error is born in {counted(answer.n_rows, 'place')}", "bold")]
    elif summary.verdict == "imprecise":
        kinds = ", ".join(dict.fromkeys(located.imprecise.values()))
        phrases = [(f"imprecise: {counted(answer.n_rows, 'step')} with the noise of {kinds}", "yellow")]
    phrases.append((f"{counted(located.paired, 'tensor')} compared", None))
    if located.tokens:
        phrases.append((f"{counted(located.tokens, 'token')} aligned", None))
    if located.not_compared:
        phrases.append((f"{located.not_compared:,} not compared", None))
    if outputs := output_phrase(answer):
        phrases.append((outputs, None))
    warnings = [line for text in answer.warnings for line in screen.wrap(f"warning: {printable(text)}")]
    notes = [line for text in located_notes(answer) for line in screen.wrap(printable(text))]
    parts = _origins(answer, screen), [*screen.flow(phrases, " · "), *notes, *warnings]
    return ["\n".join(part) for part in parts if part]


def _origins(answer: Answer, screen: Screen) -> list[str]:
    """A fault that recurs from layer to layer is shown once."""
    alike: dict[tuple[object, ...], list[_Origin]] = {}
    rows = answer.rows()
    names = [row["name"] for row in rows]
    for row, pattern, layer in zip(rows, name_patterns(names), layer_numbers(names)):
        alike.setdefault((pattern, row["phase"], _starred(row["change"], layer)), []).append(
            _Origin(row, pattern, layer)
        )
    groups = [
        shown
        for origins in alike.values()
        for shown in ([origins] if len(origins) >= _FEWEST_ALIKE else [[origin] for origin in origins])
    ]
    lines = [line for group in groups[:_MOST_SHOWN] for line in _described(group, screen)]
    if rest := [origin.row["name"] for group in groups[_MOST_SHOWN:] for origin in group]:
        lines += screen.wrap(
            printable(f"and {len(rest):,} more, which the rows and a report have: {some_of(rest)}")
        )
    return lines


def _starred(text: str | None, layer: int | None) -> str | None:
    """Put a star for the layer's number, where a name in the text has it."""
    return text if not text or layer is None else re.sub(rf"(?<=[A-Za-z_][.-]){layer}\b", "*", text)


def _described(origins: list[_Origin], screen: Screen) -> list[str]:
    row, pattern, layer = origins[0]
    is_one = len(origins) == 1
    name = cell(row["name"] if is_one else pattern) + (f" [step={row['step']}]" if row.get("step") else "")
    heading: list[Phrase] = [(name, "bold")]
    if row["phase"] == "backward":
        heading.append(("backward", "bold"))
    if not is_one:
        heading.append((_layers([origin.layer for origin in origins]), None))
    heading.append((_size([origin.row for origin in origins]), "dim"))
    cause = row["detail"] if row["cause"] == "unknown" else f"{row['cause']}: {row['detail']}"
    # What differs in the code says more than an error that fits no pattern.
    cause = None if row["change"] and row["cause"] == "unknown" and row["position"] is None else cause
    change = row["change"]
    place = None
    if row["port_name"] != row["name"]:
        node = row["port_node"] if row["port_node"] and row["port_node"] not in row["port_name"] else None
        place = f"in the port: {row['port_name']}" + (f", at {node}" if node else "")
    if not is_one:
        change = _starred(change, layer)
        place = _starred(place, layer)
        cause = cause and f"at {row['name']}, {cause}"
    explanation = [line for text in (change, cause, place) if text for line in screen.wrap(cell(text), 4)]
    return [*screen.flow(heading, "  "), *explanation]


def _layers(layers: list[int | None]) -> str:
    numbers = sorted({layer for layer in layers if layer is not None})
    if len(numbers) != len(layers):
        return counted(len(layers), "place")
    if numbers[-1] - numbers[0] + 1 == len(numbers):
        return f"in layers {numbers[0]} to {numbers[-1]}"
    if len(numbers) > _MOST_SHOWN:
        return f"in {len(numbers):,} layers from {numbers[0]} to {numbers[-1]}"
    return f"in layers {', '.join(map(str, numbers))}"


def _size(rows: list[dict[str, Any]]) -> str:
    errors = [row["rel_l2"] for row in rows]
    if None in errors:
        return ", ".join(dict.fromkeys(row["status"] for row in rows))
    size = "rel_l2 " + " to ".join(dict.fromkeys(f"{error:.2g}" for error in (min(errors), max(errors))))
    times = rows[0]["excess"] if len(rows) == 1 else None
    return size + (f", {times:,.0f} times its noise" if times and times < 1000 else "")
