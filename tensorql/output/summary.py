"""The sentences around a table say what was counted, and which gates held."""

from __future__ import annotations

from collections.abc import Sequence
from math import isnan

from tensorql.answer.answer import Answer, Culprit, Gate
from tensorql.answer.cells import cell, exact
from tensorql.core.errors import printable, some_of
from tensorql.core.statuses import STATUSES
from tensorql.core.units import counted, format_size
from tensorql.output.text.screen import STATUS_STYLES, Screen

_VERDICT_LINES = 22
_MEASURES = {"kl": "KL", "squared_error": "relative squared error", "loss": "change in the loss"}

Phrase = tuple[str, str | None]
"""A phrase is some words and their style."""


def status_counts(answer: Answer) -> dict[str, int]:
    """Return the count of each status that occurs, worst first."""
    counts = answer.summary.statuses.counts if answer.summary.statuses else {}
    return {status: counts[status] for status in STATUSES if counts.get(status)}


def verdict_phrases(answer: Answer) -> list[Phrase]:
    """Say what a comparison of two traces comes to. Any other answer gets no phrase."""
    trace = answer.summary.trace
    if trace is None or trace.verdict is None:
        return []
    if trace.origins:
        n_more = len(trace.origins) - 1
        more = f", and in {counted(n_more, 'more place')}" if n_more else ""
        place: list[Phrase] = [(cell(trace.reason), None)] if trace.reason else []
        return [(f"{trace.verdict}: error is born at {cell(trace.origins[0])}{more}", "bold"), *place]
    if trace.verdict == "fault":
        return [(f"fault: {cell(trace.reason)}" if trace.reason else "fault", "bold")]
    if trace.verdict == "undecided":
        return [(f"undecided: {cell(trace.reason)}", "yellow")]
    return [(trace.verdict, "green")]


def impact_phrases(answer: Answer) -> list[Phrase]:
    """Say what the shares are shares of."""
    impact = answer.summary.impact
    if impact is None:
        return []
    measure = _MEASURES[impact.measure]
    phrases: list[Phrase] = []
    if impact.total is not None:
        error = f" ± {impact.total_se:.2g}" if impact.total_se else ""
        phrases.append((f"{measure} {impact.total:.4g}{error}", "bold"))
    if impact.predicted is not None and impact.nbytes is not None:
        phrases += [(f"predicted {impact.predicted:.4g}", None), (format_size(impact.nbytes), "bold")]
    elif impact.total and impact.explained is not None:
        phrases.append(
            (
                f"the shares add up to {impact.explained / impact.total:.1%}",
                None if impact.adds_up else "yellow",
            )
        )
    if len(impact.totals) > 1:
        phrases += [(f"{cell(form)}: {measure} {total:.4g}", None) for form, total in impact.totals.items()]
    return [*phrases, (f"{impact.batches:,} batch{'es' * (impact.batches != 1)}", None)]


def output_phrase(answer: Answer) -> str | None:
    """Say how far off the results of `locate`'s untouched calls are, if at all."""
    error = answer.summary.located and answer.summary.located.output_rel_l2
    if not error:
        return None
    return "outputs hold NaN or infinity" if isnan(error) else f"outputs are off by rel_l2 {error:.2g}"


def located_notes(answer: Answer) -> list[str]:
    """Say what `locate` found besides its rows."""
    located = answer.summary.located
    if located is None:
        return []
    notes = []
    if located.ties:
        notes.append(
            f"the sides choose differently among scores that are within noise, at {some_of(located.ties)}"
        )
    if answer.summary.verdict == "imprecise":
        if set(located.imprecise.values()) != {located.precision}:
            notes.append("if that arithmetic is intended, declare it with precision=")
    elif located.imprecise:
        kinds = ", ".join(dict.fromkeys(located.imprecise.values()))
        notes.append(f"also noisier than declared, as in {kinds}: {some_of(list(located.imprecise))}")
    return notes


def summary_phrases(answer: Answer, cost: bool = False) -> list[Phrase]:
    """`cost` adds bytes and seconds, which vary from run to run."""
    summary = answer.summary
    phrases = [*verdict_phrases(answer), *impact_phrases(answer)]
    if answer.gate is None and answer.n_rows != summary.selected and not answer.figures:
        phrases.append((counted(answer.n_rows, "value" if answer.statement == "peek" else "row"), None))
    if summary.selected is not None:
        phrases.append((counted(summary.selected, "tensor"), None))
    for status, count in status_counts(answer).items():
        phrases.append((f"{count:,} {status}", STATUS_STYLES[status]))
    if summary.complete is False:
        phrases.append(("stopped early at the limit", None))
    if summary.trace and summary.trace.replayed:
        phrases.append(("replayed", None))
    if summary.verdict == "undecided" and summary.statuses and summary.statuses.first is not None:
        phrases.append((f"first to differ: {cell(summary.statuses.first)}", None))
    if answer.gate is None:
        phrases += [(note, "yellow") for note in answer.notes]
    if cost:
        phrases += cost_phrases(answer)
    return phrases


def cost_phrases(answer: Answer) -> list[Phrase]:
    summary = answer.summary
    words = []
    if summary.bytes_read is not None and answer.statement not in ("list", "show"):
        words.append(f"read {format_size(summary.bytes_read)}" if summary.bytes_read else "read nothing")
    if summary.seconds is not None:
        words.append(f"{summary.seconds:.2f} s")
    return [(" in ".join(words), "dim")] if words else []


def gate_title(answer: Answer) -> str:
    assert answer.gate is not None
    return printable(answer.label or " ".join(answer.gate.condition.split()))


def gate_outcome(gate: Gate) -> str:
    """The result may hold users' text."""
    return "; ".join([_rows_judged(gate), *gate.notes])


def _rows_judged(gate: Gate) -> str:
    if gate.passed:
        return f"{counted(gate.n_judged, 'row')} checked"
    failures = f"{gate.n_failed:,} of {counted(gate.n_judged, 'row')} failed"
    if gate.vacuous:
        return f"nothing was compared; {failures}" if gate.n_failed else "nothing was compared"
    return failures


def blame(culprit: Culprit) -> str:
    text = printable(f"{culprit.name}: {culprit.detail}" if culprit.detail else culprit.name)
    if culprit.index is None:
        return text
    sides = (("ref", culprit.ref_value), ("act", culprit.act_value))
    known = [f"{side} {cell(value, exact)}" for side, value in sides if value is not None]
    return f"{text}; at {cell(culprit.index)} {', '.join(known)}".rstrip()


def gate_lines(answer: Answer, screen: Screen) -> list[str]:
    gate = answer.gate
    assert gate is not None
    badge = screen.paint("PASS", "green") if gate.passed else screen.paint("FAIL", "alarm")
    lines = screen.wrap(f"{gate_title(answer)}: {gate_outcome(gate)}", 6)
    lines[0] = badge + lines[0][4:]
    if not gate.passed and gate.culprit is not None:
        lines += screen.wrap(f"worst is {blame(gate.culprit)}", 6)
    return lines


def headline(answers: Sequence[Answer]) -> str:
    """The script must have at least one gate."""
    outcomes = [answer.passed for answer in answers if answer.gate]
    if all(outcomes):
        return f"PASSED: {counted(len(outcomes), 'gate')} held"
    return f"FAILED: {outcomes.count(False):,} of {counted(len(outcomes), 'gate')} failed"


def verdict(answers: Sequence[Answer], width: int | None = None, color: bool = False) -> str:
    """Say how a script's gates went. Passed ones give way to keep it to one screen. Failed ones never do."""
    screen = Screen(width, color)
    gates = [answer for answer in answers if answer.gate]
    failed = [answer for answer in gates if not answer.passed]
    lines = [line for answer in gates for line in gate_lines(answer, screen)]
    if len(lines) > _VERDICT_LINES:
        lines = [line for answer in failed for line in gate_lines(answer, screen)]
        notes = (note for answer in gates if answer.gate and answer.passed for note in answer.gate.notes)
        lines += [line for note in dict.fromkeys(notes) for line in screen.wrap(f"passed, but {note}")]
    rule = screen.paint("─" * min(width or 72, 72), "dim")
    return "\n".join([rule, *lines, screen.paint(headline(gates), "alarm" if failed else "green")])
