"""Write answers as Markdown that is fit for a pull request."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorql.answer.answer import Answer, Table
from tensorql.answer.cells import column_cells, is_numeric
from tensorql.core.errors import printable
from tensorql.output.summary import blame, gate_outcome, gate_title, headline, summary_phrases
from tensorql.output.text.views_to_paste import fixed_diff

_FOLDED_ABOVE = 25
_INERT_WORD = re.compile(
    r"[('\"]?(?:[^\W_]+(?:[_,+-][^\W_]+|\.[0-9]+)*)?[)'\"%]*[.,:;?]?|-|[<>]=?|=|\[[0-9,]+\]"
)
_UNFIT_FOR_BACKTICKS = re.compile(r"[`|\\]|<[A-Za-z/!?]|^\s|\s$|^$")
_MARKUP = re.compile(r"[^\w .,]|_")


def code(text: str) -> str:
    """Code is the one place where a host makes no links, mentions or emoji of text."""
    if not _UNFIT_FOR_BACKTICKS.search(text):
        return f"`{text}`"
    return f"<code>{_MARKUP.sub(lambda found: f'&#{ord(found[0])};', text)}</code>"


def prose(text: str) -> str:
    return " ".join(word if _INERT_WORD.fullmatch(word) else code(word) for word in text.split(" "))


def to_markdown(answer: Answer) -> str:
    blocks = []
    if answer.gate:
        blocks.append(_gate_line(answer))
    elif answer.label:
        blocks.append(f"**{prose(printable(answer.label).strip())}**")
    if answer.message is not None:
        lines = [printable(line) for line in answer.message.split("\n")]
        return "\n\n".join([*blocks, prose(lines[0]) if len(lines) == 1 else _fenced(lines)])
    if answer.n_rows > _FOLDED_ABOVE:
        blocks += [f"<details><summary>{answer.n_rows:,} rows</summary>", _table(answer.table), "</details>"]
    elif answer.n_rows or (answer.table and not answer.gate):
        blocks.append(_table(answer.table))
    blocks.append(" · ".join(prose(phrase) for phrase, _ in summary_phrases(answer)))
    blocks += [f"> Warning: {prose(printable(warning))}" for warning in answer.warnings]
    if fix := fixed_diff(answer):
        blocks.append(_fenced(fix))
    return "\n\n".join(filter(None, blocks))


def markdown_verdict(answers: Sequence[Answer]) -> str:
    gates = [f"- {_gate_line(answer)}" for answer in answers if answer.gate]
    return "\n".join([f"### {headline(answers)}", "", *gates])


def _gate_line(answer: Answer) -> str:
    gate = answer.gate
    assert gate is not None
    title = prose(gate_title(answer)) if answer.label else code(gate_title(answer))
    line = f"{'✅ **PASS**' if gate.passed else '❌ **FAIL**'} {title}: {prose(gate_outcome(gate))}"
    return f"{line}. Worst is {code(blame(gate.culprit))}" if gate.culprit and not gate.passed else line


def _fenced(lines: list[str]) -> str:
    longest = max(map(len, re.findall("`+", "\n".join(lines))), default=0)
    fence = "`" * max(3, longest + 1)
    return "\n".join([f"{fence}text", *lines, fence])


def _table(table: Table) -> str:
    columns = []
    for key, values in table.items():
        cells = column_cells(key, values)
        if not is_numeric(values):
            spell = code if key in ("name", "fix") else prose
            spelled = {text: spell(text) for text in set(cells)}
            cells = [spelled[text] for text in cells]
        columns.append([prose(printable(key)), "---:" if is_numeric(values) else "---", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns))
