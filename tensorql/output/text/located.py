"""Draw the answer of `locate`: each origin with its cause, and the verdict."""

from __future__ import annotations

from typing import Any

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.core.errors import printable
from tensorql.core.units import counted
from tensorql.names.layers import name_patterns
from tensorql.output.summary import located_notes, verdict_phrases
from tensorql.output.text.screen import Screen

_SHOWN_ALIKE = 2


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
    if located.not_compared:
        phrases.append((f"{located.not_compared:,} not compared", None))
    if located.output_rel_l2:
        phrases.append((f"outputs are off by rel_l2 {located.output_rel_l2:.2g}", None))
    warnings = [line for text in answer.warnings for line in screen.wrap(f"warning: {printable(text)}")]
    notes = [line for text in located_notes(answer) for line in screen.wrap(printable(text))]
    parts = _origins(answer, screen), [*screen.flow(phrases, " · "), *notes, *warnings]
    return ["\n".join(part) for part in parts if part]


def _origins(answer: Answer, screen: Screen) -> list[str]:
    """The same fault in every layer is shown for the first few."""
    alike: dict[tuple[object, ...], list[dict[str, Any]]] = {}
    origins = answer.rows()
    for row, pattern in zip(origins, name_patterns(row["name"] for row in origins)):
        alike.setdefault((pattern, row["change"]), []).append(row)
    lines = []
    for rows in alike.values():
        shown = rows if len(rows) <= _SHOWN_ALIKE + 1 else rows[:_SHOWN_ALIKE]
        lines += [line for row in shown for line in _origin(row, screen)]
        if len(shown) < len(rows):
            lines += screen.wrap(
                f"and {len(rows) - len(shown):,} more like these, up to {cell(rows[-1]['name'])}", 4
            )
    return lines


def _origin(row: dict[str, Any], screen: Screen) -> list[str]:
    name = cell(row["name"]) + (f" [step={row['step']}]" if row.get("step") else "")
    size = row["status"]
    if row["rel_l2"] is not None:
        times = row["excess"]
        size = f"rel_l2 {row['rel_l2']:.2g}" + (
            f", {times:,.0f} times its noise" if times and times < 1000 else ""
        )
    cause = row["detail"] if row["cause"] == "unknown" else f"{row['cause']}: {row['detail']}"
    # What differs in the code says more than an error that fits no pattern.
    texts = [row["change"], None if row["change"] and row["cause"] == "unknown" else cause]
    if row["port_name"] != row["name"]:
        node = row["port_node"] if row["port_node"] and row["port_node"] not in row["port_name"] else None
        texts.append(f"in the port: {row['port_name']}" + (f", at {node}" if node else ""))
    explanation = [line for text in texts if text for line in screen.wrap(cell(text), 4)]
    return [*screen.flow([(name, "bold"), (size, "dim")], "  "), *explanation]
