"""The HTML report is one page that works offline. Its script draws tables and charts from embedded data."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from tensorql.answer.answer import Answer, Heatmap, Histogram
from tensorql.core.errors import TensorQLError, printable
from tensorql.core.statuses import BROKEN_STATUSES, STATUSES
from tensorql.output.charts.lines import charts_beside_table
from tensorql.output.charts.marks import COLORS, LINE_TONES
from tensorql.output.charts.svg import to_svg
from tensorql.output.html.lending import lending
from tensorql.output.html.notebook import html_table
from tensorql.output.html.page_data import section_data
from tensorql.output.html.page_header import as_lines, as_text, badge, page_header, page_title
from tensorql.output.script import ScriptRun
from tensorql.output.summary import gate_title, summary_phrases
from tensorql.output.text.views_to_paste import fixed_diff, pastes_whole_fix, unfixed_sentence

MAX_FIGURES = 60
_SCRIPTS = (
    *(f"page_{part}.js" for part in ("dom", "filter", "table", "paint", "charts", "figures")),
    "page.js",
)


def to_page(run: ScriptRun) -> str:
    style = _asset("page.css")
    script = "\n".join(map(_asset, _SCRIPTS))
    # The policy lets nothing run or load but these two, whatever a tensor is called.
    policy = (
        f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    )
    answers = run.findings
    sections = []
    drawn = []
    for number, answer in enumerate(answers):
        is_wanted = answer.passed is False or not run.gates or len(answers) == 1
        figures, note = _figures(answer, with_details=is_wanted and run.error is None)
        sections.append(_section(number, answer, not answer.passed or len(answers) == 1, note))
        drawn.append(figures)
    data = [
        section_data(answer, figures) | lent
        for answer, figures, lent in zip(answers, drawn, lending(answers, drawn))
    ]
    lines = {tone: COLORS[tone] for tone in LINE_TONES}
    embedded = {"statuses": STATUSES, "broken": BROKEN_STATUSES, "lineColors": lines, "sections": data}
    payload = json.dumps(embedded, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>{page_title(run)}</title><style>{style}</style></head>
<body>{page_header(run)}
<main>{"".join(sections)}</main><div id="tip" role="status" hidden></div>
<script id="data" type="application/json">{payload}</script><script>{script}</script></body></html>"""


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _section(number: int, answer: Answer, is_open: bool, note: str | None) -> str:
    has_condition = answer.gate and not answer.summary.located
    title = gate_title(answer) if has_condition else printable(answer.label or answer.statement)
    facts = " · ".join(text for text, _ in summary_phrases(answer, cost=True) if text not in answer.notes)
    parts = [_statement(answer, answer.text)] if answer.text not in ("", answer.statement) else []
    parts += [f'<p class="warning">{as_text(text)}</p>' for text in [*answer.warnings, *filter(None, [note])]]
    if answer.message is not None:
        parts.append(f"<pre>{as_lines(answer.message)}</pre>")
    parts += _view(answer)
    if answer.n_rows:
        charts = "".join(map(to_svg, charts_beside_table(answer)))
        parts.append(f"<noscript>{charts}{html_table(answer)}</noscript>")
    heading = f'{badge(answer)}<h2>{escape(title)}</h2><span class="facts">{escape(facts)}</span>'
    parts.insert(0, f"<summary>{heading}</summary>")
    opened = " open" if is_open else ""
    return f'<details id="section-{number}"{opened}>{"".join(parts)}</details>'


def _statement(answer: Answer, text: str) -> str:
    """Only what can run by itself is offered to copy."""
    script = answer.standalone and answer.standalone(text)
    return f'<pre class="statement">{as_lines(script)}</pre>' if script else f"<pre>{as_lines(text)}</pre>"


def _view(answer: Answer) -> list[str]:
    """Return the steps that `why` proposes, or that `align` or `locate` has applied."""
    summary = answer.summary
    if fix := fixed_diff(answer):
        title = (
            "The fix, to paste"
            if pastes_whole_fix(answer)
            else "The fix for all but the exceptions, to paste"
        )
        unfixed = f"<p>{escape(sentence)}</p>" if (sentence := unfixed_sentence(answer)) else ""
        return [f"<h3>{title}</h3>{unfixed}", _statement(answer, "\n".join(fix))]
    applied = summary.aligned
    views = {"reference": applied.reference_view, "actual": applied.view} if applied else {}
    return [
        f'<h3>The {side} is aligned by</h3><pre class="steps">{as_lines(view)}</pre>'
        for side, view in views.items()
        if view
    ]


def _figures(answer: Answer, with_details: bool) -> tuple[Sequence[Histogram | Heatmap], str | None]:
    """Return the figures to draw, with a note on any that are left out."""
    if len(answer.figures) > MAX_FIGURES:
        return answer.figures[:MAX_FIGURES], f"Only the first {MAX_FIGURES} figures are drawn."
    if answer.figures or answer.details is None or not with_details:
        return answer.figures, None
    try:
        return answer.details(), None
    except TensorQLError as error:  # A later statement may have dropped the snapshot.
        return (), f"The worst tensors could not be read again for their figures: {error.message}"
