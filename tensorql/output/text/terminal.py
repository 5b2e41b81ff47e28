"""A whole answer as text for people."""

from __future__ import annotations

from tensorql.answer.answer import Answer
from tensorql.answer.chart import Chart
from tensorql.core.errors import printable
from tensorql.output.charts.figures_text import draw_figure, draw_profile
from tensorql.output.summary import cost_phrases, gate_lines, summary_phrases
from tensorql.output.text.causes import alignment_lines, draw_causes, has_causes, paste_lines
from tensorql.output.text.grid import draw_array, is_array
from tensorql.output.text.located import draw_located
from tensorql.output.text.screen import Screen
from tensorql.output.text.table import draw_table

_SHORTEST_PROFILE = 8
_FEWEST_STEPS = 3
_NOTICEABLE_SECONDS = 0.1


def draw_answer(answer: Answer, screen: Screen) -> list[str]:
    """The rows or figures, then what is said of them. A pager takes each part by itself."""
    if answer.statement == "locate":
        return draw_located(answer, screen)
    on_terminal = screen.width is not None
    body: list[str] = []
    if answer.message is not None:
        lines = [part for line in answer.message.split("\n") for part in screen.wrap(printable(line))]
        if on_terminal and len(lines) == 1 and answer.summary.get("seconds", 0) >= _NOTICEABLE_SECONDS:
            lines += screen.flow([(lines.pop(), None), *cost_phrases(answer)], " · ")
    else:
        body = _body(answer, screen) if answer.written is None or answer.passed is False else []
        lines = screen.flow(summary_phrases(answer, cost=on_terminal), " · ")
    if answer.gate:
        lines += gate_lines(answer, screen)
    elif answer.label:
        body.insert(0, screen.paint(printable(answer.label), "bold"))
    if answer.written is not None:
        lines.append(f"wrote {printable(answer.written)}")
    body[:0] = alignment_lines(answer, screen)
    lines += paste_lines(answer, screen, len(body) + len(lines))
    return ["\n".join(part) for part in (body, lines) if part]


def _body(answer: Answer, screen: Screen) -> list[str]:
    if answer.figures:
        return [line for figure in answer.figures for line in (*draw_figure(figure, screen), "")][:-1]
    if answer.plotted and answer.charts and (charts := answer.charts()):
        return [line for chart in charts for line in (*_chart(chart, screen), "")][:-1]
    if is_array(answer):
        return draw_array(answer, screen)
    if has_causes(answer):
        return draw_causes(answer, screen)
    if not answer.n_rows:
        return []
    lines = draw_table(answer.table, screen, answer.text)
    over_steps = screen.width is not None and len(set(answer.table.get("step", ()))) >= _FEWEST_STEPS
    if over_steps and answer.charts and (charts := answer.charts()):
        lines += ["", *_chart(charts[0], screen)]
    elif (
        screen.width is not None and answer.profile is not None and answer.summary.get("order") == "execution"
    ):
        profile = answer.profile()
        lines += draw_profile(answer, profile, screen) if len(profile.names) >= _SHORTEST_PROFILE else []
    return lines


def _chart(chart: Chart, screen: Screen) -> list[str]:
    from tensorql.output.charts.text import draw_chart  # Most answers have none, and start-up counts.

    return draw_chart(chart, screen)
