"""Draw an answer as static HTML. Notebooks strip scripts, so this needs none."""

from __future__ import annotations

from html import escape

from tensorql.answer.answer import Answer
from tensorql.answer.cells import column_cells, is_numeric
from tensorql.core.errors import printable
from tensorql.output.charts.lines import charts_to_show
from tensorql.output.charts.svg import to_svg
from tensorql.output.formats import render
from tensorql.output.summary import Phrase, blame, gate_outcome, gate_title, summary_phrases
from tensorql.output.text.grid import is_array
from tensorql.output.text.screen import STATUS_STYLES
from tensorql.output.text.views_to_paste import fixed_diff

MAX_ROWS = 60
_MAX_LINES = 200
_COLORS = {"alarm": "#e5484d", "yellow": "#c98200", "cyan": "#3b82f6", "green": "#2da44e", "dim": "#8c959f"}


def to_html(answer: Answer) -> str:
    parts = [_paragraph([(f"warning: {printable(warning)}", "yellow")]) for warning in answer.warnings]
    if answer.message is not None or answer.figures or is_array(answer):
        parts.append(_preformatted(render(answer, "table", width=100).split("\n")))
    else:
        charts = [to_svg(chart) for chart in charts_to_show(answer)] if answer.plotted else []
        parts += charts or ([html_table(answer)] if answer.n_rows else [])
        parts.append(_paragraph(summary_phrases(answer, cost=True)))
        if gate := answer.gate:
            badge = ("PASS", "green") if gate.passed else ("FAIL", "alarm")
            phrases: list[Phrase] = [badge, (gate_title(answer), None), (gate_outcome(gate), None)]
            if gate.culprit and not gate.passed:
                phrases.append((f"worst is {blame(gate.culprit)}", None))
            parts.append(_paragraph(phrases))
        if fix := fixed_diff(answer):
            parts.append(_preformatted(fix))
    # The classes keep MathJax away from a name with dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _colored(text: str, style: str | None) -> str:
    if style not in _COLORS:
        return escape(text)
    return f'<span style="color:{_COLORS[style]}">{escape(text)}</span>'


def _paragraph(phrases: list[tuple[str, str | None]]) -> str:
    return f"<p>{' · '.join(_colored(*phrase) for phrase in phrases)}</p>"


def _preformatted(lines: list[str]) -> str:
    if len(lines) > _MAX_LINES:
        lines = [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES:,} more lines"]
    text = escape("\n".join(lines))
    return f'<pre style="line-height:1.15">{text}</pre>'


def html_table(answer: Answer) -> str:
    columns = []
    for key, values in answer.table.items():
        align = f' style="text-align:{"right" if is_numeric(values) else "left"}"'
        styles = STATUS_STYLES if key == "status" else {}
        texts = column_cells(key, values[:MAX_ROWS])
        cells = [f"<td{align}>{_colored(text, styles.get(text))}</td>" for text in texts]
        columns.append([f"<th{align}>{escape(printable(key))}</th>", *cells])
    header, *rows = (f"<tr>{''.join(row)}</tr>" for row in zip(*columns))
    table = f"<table><thead>{header}</thead><tbody>{''.join(rows)}</tbody></table>"
    if answer.n_rows > MAX_ROWS:
        table += _paragraph([(f"the first {MAX_ROWS} of {answer.n_rows:,} rows", "dim")])
    return table
