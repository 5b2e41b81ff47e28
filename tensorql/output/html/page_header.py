"""The top of the report gives the verdict and its two sides, then the likely bugs, and then the gates."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from typing import Any
from urllib.parse import quote

from tensorql.answer.answer import Answer
from tensorql.answer.summary import FoldedPattern
from tensorql.core.errors import printable
from tensorql.core.records import dataclass
from tensorql.core.units import counted
from tensorql.output.html.page_data import row_labels
from tensorql.output.html.short_names import with_short_paths
from tensorql.output.script import ScriptRun
from tensorql.output.summary import (
    blame,
    gate_outcome,
    gate_title,
    headline,
    located_notes,
    output_phrase,
    status_counts,
)

_MOST_FINDINGS = 6
_MOST_PAIRS = 3
_VERDICTS = {
    "equal": ("pass", "Every tensor is equal"),
    "rounding": ("pass", "No fault: the differences are rounding"),
    "undecided": ("differs", "Undecided"),
}


@dataclass(frozen=True)
class _Finding:
    title: str
    row: str
    """`row` is the label that its link selects."""
    cause: str = ""
    detail: str = ""


def as_text(text: str) -> str:
    return escape(printable(text))


def as_lines(text: str) -> str:
    return "\n".join(map(as_text, text.split("\n")))


def badge(answer: Answer) -> str:
    outcome = "pass" if answer.passed else "fail"
    return f'<span class="badge {outcome}">{outcome.upper()}</span>' if answer.gate else ""


def page_title(run: ScriptRun) -> str:
    parts = (_verdict(run)[1], _pairs(run.findings), _report_name(run))
    return as_text(" · ".join(filter(None, parts)))


def page_header(run: ScriptRun) -> str:
    tone, verdict = _verdict(run)
    answers = run.findings
    pairs = f' <span class="sides">{as_text(pairs)}</span>' if (pairs := _pairs(answers)) else ""
    parts = [f"<p>{as_text(_report_name(run))}</p><h1>{as_text(verdict)}{pairs}</h1>"]
    if run.error is not None:
        parts.append(f'<pre class="error">{as_lines(run.error)}</pre>')
    notes = dict.fromkeys(note for answer in answers for note in _notes(answer))
    parts += [f'<p class="warning">{as_text(note)}</p>' for note in notes]
    parts += _finding_lists(answers)
    return f'<header class="{tone}">{"".join(parts)}{_gate_list(answers)}</header>'


def _report_name(run: ScriptRun) -> str:
    name = with_short_paths(run.title or "", _names_of_sides(run.findings))
    is_said = re.sub(r"the \w+ \((.*?)\)", r"\1", _pairs(run.findings)) == name
    return "TensorQL report" if is_said or not name else name


def _verdict(run: ScriptRun) -> tuple[str, str]:
    answers = run.findings
    if run.error is not None:
        return "fail", "ERROR: the script did not finish"
    is_located_alone = len(answers) == 1 and answers[0].summary.located is not None
    if run.gates and not is_located_alone:
        tone = "pass" if all(answer.passed for answer in run.gates) else "fail"
        return tone, headline(run.gates)
    compared = [answer for answer in answers if answer.summary.statuses]
    if len(compared) != 1:
        return "plain", counted(len(answers), "result") if len(answers) > 1 else "Results"
    return _verdict_of_comparison(compared[0])


def _verdict_of_comparison(answer: Answer) -> tuple[str, str]:
    summary = answer.summary
    counts = status_counts(answer)
    if summary.exceptions:
        return "fail", f"{counted(len(summary.exceptions), 'exception')} found"
    if summary.verdict == "imprecise":
        return "fail", f"Imprecise: {counted(len(summary.origins), 'step')} noisier than declared"
    if summary.trace and summary.origins:
        if summary.trace.replayed:
            return "fail", f"Fault: error is born in {counted(len(summary.origins), 'place')}"
        return "fail", f"Fault: error is first born at {summary.origins[0]}"  # One fault can hide others.
    if summary.verdict in _VERDICTS and (answer.gate or not _broken(counts)):
        tone, words = _VERDICTS[summary.verdict]
        return "fail" if answer.passed is False else tone, words
    return "plain", _tally(counts, summary.complete is not False)


def _broken(counts: dict[str, int]) -> int:
    return sum(count for status, count in counts.items() if status not in ("differs", "close", "equal"))


def _tally(counts: dict[str, int], is_complete: bool) -> str:
    total = sum(counts.values())
    n_unlike = counts.get("differs", 0) + _broken(counts)
    tensors = counted(total, "tensor") + ("" if is_complete else " read")
    if n_unlike:
        return f"{n_unlike:,} of {tensors} {'differs' if n_unlike == 1 else 'differ'}"
    return f"{tensors}, all {' or '.join(reversed(counts))}" if total else "Nothing was compared"


def _pairs(answers: Sequence[Answer]) -> str:
    """Name the sides, as in `act against ref`."""
    named = list(dict.fromkeys(answer.sides.names for answer in answers if answer.sides))
    paired = {name for names in named if len(names) > 1 for name in names}
    texts = [" against ".join(reversed(names)) for names in named if len(names) > 1 or names[0] not in paired]
    more = [f"and {len(texts) - _MOST_PAIRS:,} more"] if len(texts) > _MOST_PAIRS else []
    return with_short_paths("; ".join([*texts[:_MOST_PAIRS], *more]), _names_of_sides(answers))


def _whose(answer: Answer, answers: Sequence[Answer]) -> str:
    """Name one statement's sides, if the report has other pairs that they could be taken for."""
    pairs = {each.sides.names for each in answers if each.sides and len(each.sides.names) > 1}
    if len(pairs) < 2 or answer.sides is None:
        return ""
    return with_short_paths(" against ".join(reversed(answer.sides.names)), _names_of_sides(answers))


def _names_of_sides(answers: Sequence[Answer]) -> list[str]:
    return [name for answer in answers if answer.sides for name in answer.sides.names]


def _notes(answer: Answer) -> list[str]:
    summary = answer.summary
    notes = [*answer.notes, *located_notes(answer)]
    if summary.trace and summary.verdict == "undecided" and (answer.gate is None or summary.located):
        notes.insert(0, f"undecided: {summary.trace.reason}")
    if outputs := output_phrase(answer):
        notes.append(f"The {outputs}.")
    return notes


def _finding_lists(answers: Sequence[Answer]) -> list[str]:
    """Several statements may find the same thing. It is listed once, with its cause if one of them has it."""
    lists: dict[str, dict[str, tuple[int, _Finding]]] = {}
    for number, answer in enumerate(answers):
        for heading, findings in _findings(answer).items():
            listed = lists.setdefault(", in ".join(filter(None, [heading, _whose(answer, answers)])), {})
            for finding in findings:
                key = f"{answer.sides and answer.sides.names} {finding.title} {finding.cause}"
                listed.setdefault(key, (number, finding))
    return [_finding_list(heading, list(listed.values())) for heading, listed in lists.items() if listed]


def _findings(answer: Answer) -> dict[str, list[_Finding]]:
    summary = answer.summary
    patterns = summary.diagnosis.patterns if summary.diagnosis else []
    return {
        "Exceptions, the likely bugs": _of_rows(answer, summary.exceptions),
        "Where error is born": _of_rows(answer, summary.origins),
        "Differences that no view undoes": [_of_pattern(each) for each in patterns if not each.convention],
        "Conventions": [_of_pattern(each) for each in patterns if each.convention],
    }


def _of_rows(answer: Answer, names: Sequence[str]) -> list[_Finding]:
    rows: dict[object, dict[str, Any]] = {}
    for row in answer.rows() if names and "cause" in answer.table else ():
        rows.setdefault(row.get("name"), row)
    findings = []
    for name in names:
        row = rows.get(name, {"name": name})
        (label,) = row_labels({key: [value] for key, value in row.items()})
        cause = "" if row.get("cause") in (None, "unknown") else row["cause"]
        detail = None if row.get("change") and not cause else row.get("detail")
        error = None
        if row.get("rel_l2") and (cause or not detail):  # A detail with no cause gives the size itself.
            error = f"rel_l2 {row['rel_l2']:.2g}"
        status = row.get("status") if row.get("status") != "differs" else None
        explanation = "; ".join(filter(None, [row.get("change"), detail, error]))
        is_first_pass = answer.statement == "locate" and not row.get("step")
        findings.append(_Finding(name if is_first_pass else label, label, cause or status or "", explanation))
    return findings


def _of_pattern(pattern: FoldedPattern) -> _Finding:
    names = pattern.names
    title = pattern.pattern + (f" ×{len(names):,}" if len(names) > 1 else "")
    is_unexplained = pattern.cause == "unknown" and pattern.status != "differs"
    cause = pattern.status if is_unexplained else pattern.cause
    return _Finding(title, names[0], cause or "", pattern.detail or "")


def _address(section: int, label: str) -> str:
    return f"#section-{section}&amp;row.{section}={quote(printable(label), safe='')}"


def _finding_list(heading: str, findings: list[tuple[int, _Finding]]) -> str:
    items = []
    for number, finding in findings:
        colon = ":" if finding.detail else ""
        cause = f"<strong>{as_text(finding.cause)}{colon}</strong> " if finding.cause else ""
        link = f'<a href="{_address(number, finding.row)}"><code>{as_text(finding.title)}</code></a>'
        items.append(f"<li>{link} {cause}{as_text(finding.detail)}</li>")
    shown = "".join(items[:_MOST_FINDINGS])
    rest = items[_MOST_FINDINGS:]
    more = f"<details><summary>{len(rest):,} more</summary><ul>{''.join(rest)}</ul></details>" if rest else ""
    return f'<div class="findings"><h2>{as_text(heading)}</h2><ul>{shown}</ul>{more}</div>'


def _gate_list(answers: Sequence[Answer]) -> str:
    """Those that failed come first."""
    items = []
    for number, answer in sorted(enumerate(answers), key=lambda pair: bool(pair[1].passed)):
        if (gate := answer.gate) and (not answer.summary.located or len(answers) > 1):
            link = f'<a href="#section-{number}">{escape(gate_title(answer))}</a>'
            worst = ""
            if gate.culprit and not gate.passed:
                address = _address(number, gate.culprit.name)
                worst = f'<a class="worst" href="{address}"><code>{escape(blame(gate.culprit))}</code></a>'
            own_notes = tuple(note for note in gate.notes if note not in answer.notes)
            facts = [printable(_whose(answer, answers)), gate_outcome(replace(gate, notes=own_notes))]
            outcome = f"<span>{escape(': '.join(filter(None, facts)))}</span>"
            items.append(f"<li>{badge(answer)}<div>{link} {outcome}{worst}</div></li>")
    return f'<h2>Gates</h2><ul class="gates">{"".join(items)}</ul>' if items else ""
