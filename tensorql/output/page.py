"""The HTML report: one page that works offline. Its script draws the tables and charts from embedded data."""

from __future__ import annotations

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

from tensorql.core.answer import BROKEN_STATUSES, STATUSES, Answer, Heatmap, Histogram
from tensorql.core.cells import column_cells, is_numeric, rounded
from tensorql.core.errors import TensorQLError, printable
from tensorql.output.causes import fixed_diff
from tensorql.output.chart_svg import charts_beside_table, to_svg
from tensorql.output.charts import figure_caption, landmark, order_name
from tensorql.output.notebook import html_table
from tensorql.output.records import jsonable
from tensorql.output.script import ScriptRun
from tensorql.output.summary import blame, gate_outcome, gate_title, headline, status_counts, summary_phrases

MAX_FIGURES = 60


def to_page(run: ScriptRun) -> str:
    style, script = (Path(__file__).with_name(f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    # The policy lets nothing run or load but these two, whatever a tensor is called.
    policy = (
        f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    )
    answers = run.findings
    sections, data = [], []
    for number, answer in enumerate(answers):
        is_open = not answer.passed or len(answers) == 1
        figures, note = _figures(answer, with_details=is_open and run.error is None)
        sections.append(_section(number, answer, is_open, note))
        data.append(_data(answer, figures))
    embedded = {"statuses": STATUSES, "broken": BROKEN_STATUSES, "sections": data}
    payload = json.dumps(embedded, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    tone, verdict = _verdict(run)
    subject = _text(run.title or "TensorQL report")
    error = f'<pre class="error">{_lines(run.error)}</pre>' if run.error is not None else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>{verdict} · {subject}</title><style>{style}</style></head>
<body><header class="{tone}"><p>{subject}</p><h1>{verdict}</h1>{error}{_gate_list(answers)}</header>
<main>{"".join(sections)}</main><div id="tip" hidden></div>
<script id="data" type="application/json">{payload}</script><script>{script}</script></body></html>"""


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _text(text: str) -> str:
    return escape(printable(text))


def _lines(text: str) -> str:
    return "\n".join(map(_text, text.split("\n")))


def _verdict(run: ScriptRun) -> tuple[str, str]:
    if run.error is not None:
        return "fail", "ERROR: the script did not finish"
    if run.gates:
        return "pass" if all(answer.passed for answer in run.gates) else "fail", headline(run.gates)
    counts = status_counts(run.findings[0]) if len(run.findings) == 1 else {}
    return "plain", ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "Results"


def _badge(answer: Answer) -> str:
    outcome = "pass" if answer.passed else "fail"
    return f'<span class="badge {outcome}">{outcome.upper()}</span>' if answer.gate else ""


def _gate_list(answers: Sequence[Answer]) -> str:
    items = []
    for number, answer in enumerate(answers):
        if gate := answer.gate:
            link = f'<a href="#section-{number}">{escape(gate_title(answer))}</a>'
            worst = f"<code>{escape(blame(gate.culprit))}</code>" if gate.culprit and not gate.passed else ""
            items.append(
                f"<li>{_badge(answer)}<div>{link} <span>{escape(gate_outcome(gate))}</span>{worst}</div></li>"
            )
    return f"<ul>{''.join(items)}</ul>" if items else ""


def _section(number: int, answer: Answer, is_open: bool, note: str | None) -> str:
    title = gate_title(answer) if answer.gate else printable(answer.label or answer.statement)
    facts = " · ".join(phrase for phrase, _ in summary_phrases(answer, cost=True))
    parts = [f"<pre>{_lines(answer.text)}</pre>"] if answer.text else []
    parts += [f'<p class="warning">{_text(text)}</p>' for text in [*answer.warnings, *filter(None, [note])]]
    if answer.message is not None:
        parts.append(f"<pre>{_lines(answer.message)}</pre>")
    if fix := fixed_diff(answer):
        parts += ["<h3>The fix, to paste</h3><pre>", escape("\n".join(fix)), "</pre>"]
    parts += map(to_svg, charts_beside_table(answer))
    if answer.n_rows:
        parts.append(f"<noscript>{html_table(answer)}</noscript>")
    heading = f'{_badge(answer)}<h2>{escape(title)}</h2><span class="facts">{escape(facts)}</span>'
    parts.insert(0, f"<summary>{heading}</summary>")
    opened = " open" if is_open else ""
    return f'<details id="section-{number}"{opened}>{"".join(parts)}</details>'


def _figures(answer: Answer, with_details: bool) -> tuple[Sequence[Histogram | Heatmap], str | None]:
    """With a note on those that are left out."""
    if len(answer.figures) > MAX_FIGURES:
        return answer.figures[:MAX_FIGURES], f"Only the first {MAX_FIGURES} figures are drawn."
    if answer.figures or answer.details is None or not with_details:
        return answer.figures, None
    try:
        return answer.details(), None
    except TensorQLError as error:  # A later statement may have dropped the snapshot.
        return (), f"The worst tensors could not be read again for their figures: {error.message}"


def _data(answer: Answer, figures: Sequence[Histogram | Heatmap]) -> dict[str, Any]:
    table = {} if answer.figures else answer.table
    data: dict[str, Any] = {
        "columns": [_column(key, values) for key, values in table.items()],
        "isGate": answer.gate is not None,
        "figuresTitle": None if answer.figures else "Worst tensors",
        "figures": [_figure(figure) for figure in figures],
    }
    if answer.profile is not None:
        profile = answer.profile()
        data["profile"] = {
            "title": f"Error in {order_name(answer)}",
            "names": [printable(name) for name in profile.names],
            "statuses": profile.statuses,
            "errors": [None if error is None else _brief(error) for error in profile.rel_l2],
            "landmark": landmark(answer, profile),
        }
    return data


def _brief(number: float) -> float | str:
    return float(rounded(min(number, 1e308))) if math.isfinite(number) else str(number)


def _column(key: str, values: list[Any]) -> dict[str, Any]:
    """A numeric column also has each row's rank, which sorts as the unrounded values do."""
    column: dict[str, Any] = {"title": printable(key), "cells": column_cells(key, values)}
    if is_numeric(values):
        sizes = [abs(value) if isinstance(value, complex) else value for value in values]
        known = sorted({size for size in sizes if size is not None and size == size})
        ranks = {size: rank for rank, size in enumerate(known)}
        column["ranks"] = [None if size is None else ranks.get(size) for size in sizes]
    return column


def _figure(figure: Histogram | Heatmap) -> dict[str, Any]:
    data = {**jsonable(asdict(figure)), "name": printable(figure.name), "caption": figure_caption(figure)}
    if isinstance(figure, Heatmap):
        data["cells"] = [[_brief(error) for error in row] for row in figure.cells]
    return data
