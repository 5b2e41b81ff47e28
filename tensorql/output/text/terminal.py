"""Draw a whole answer as text for people."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType

from tensorql.answer.answer import Answer
from tensorql.core.errors import printable
from tensorql.output.summary import cost_phrases, gate_lines, summary_phrases
from tensorql.output.text.causes import draw_causes, has_causes
from tensorql.output.text.grid import draw_array, is_array
from tensorql.output.text.screen import Screen
from tensorql.output.text.table import draw_table
from tensorql.output.text.views_to_paste import alignment_lines, paste_lines

_FEWEST_STEPS = 3
_NOTICEABLE_SECONDS = 0.1


def draw_answer(answer: Answer, screen: Screen) -> list[str]:
    """Return the rows or figures, and then what is said of them. A pager takes each part by itself."""
    if answer.summary.located:
        from tensorql.output.text.located import draw_located

        return draw_located(answer, screen)
    on_terminal = screen.width is not None
    body: list[str] = []
    if answer.message is not None:
        lines = [part for line in answer.message.split("\n") for part in screen.wrap(printable(line))]
        if on_terminal and len(lines) == 1 and (answer.summary.seconds or 0) >= _NOTICEABLE_SECONDS:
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
        return _spaced(_painter().draw_figure(figure, screen) for figure in answer.figures)
    if answer.plotted and answer.charts and (charts := answer.charts()):
        return _spaced(_painter().draw_chart(chart, screen) for chart in charts)
    if is_array(answer):
        return draw_array(answer, screen)
    if has_causes(answer):
        return draw_causes(answer, screen)
    if not answer.n_rows:
        return []
    lines = draw_table(answer.table, screen, answer.text)
    if screen.width is None:
        return lines
    is_over_steps = len(set(answer.table.get("step", ()))) >= _FEWEST_STEPS
    if is_over_steps and answer.charts and (charts := answer.charts()):
        lines += ["", *_painter().draw_chart(charts[0], screen)]
    elif answer.profile is not None and answer.summary.in_execution_order:
        lines += _painter().draw_profile(answer, screen)
    return lines


def _spaced(blocks: Iterable[list[str]]) -> list[str]:
    """Join blocks of lines with an empty line between them."""
    return [line for block in blocks for line in (*block, "")][:-1]


def _painter() -> ModuleType:
    from tensorql.output.charts import text  # Most answers have no chart, and start-up counts.

    return text
