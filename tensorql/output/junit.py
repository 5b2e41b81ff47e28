"""JUnit XML has a suite for each gate, and a case for each row that it judged."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tensorql.answer.answer import Answer
from tensorql.core.errors import printable
from tensorql.output.script import ScriptRun
from tensorql.output.summary import blame, gate_title

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def to_junit(run: ScriptRun) -> str:
    root = Element("testsuites", name=printable(run.title or "tensorql"))
    titles: set[str] = set()
    for number, answer in enumerate(run.gates, 1):
        title = gate_title(answer)
        title = f"{title} (gate {number})" if title in titles else title  # CI merges cases of one name.
        titles.add(title)
        _add_gate(SubElement(root, "testsuite", name=title), answer)
    if run.error is not None:
        _add_case(SubElement(root, "testsuite", name="script"), "runs to its end", "error", run.error)
    elif not run.gates:
        suite = SubElement(root, "testsuite", name="script")
        _add_case(suite, "has a gate", "skipped", "no statement has an 'expect', so nothing was judged")
    for element in (root, *root):
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode")


def _add_gate(suite: Element, answer: Answer) -> None:
    gate = answer.gate
    assert gate is not None
    suite.set("time", f"{answer.summary.seconds or 0:.3f}")
    for judgement in gate.judgements():
        failure = None if judgement.failure is None else printable(judgement.failure)
        if failure is not None and gate.culprit and gate.culprit.name == judgement.name:
            failure += f"\nworst is {blame(gate.culprit)}"
        _add_case(suite, judgement.name, "failure", failure)
    if gate.vacuous:
        _add_case(suite, "compares something", "failure", "nothing was compared")
    if gate.notes:
        SubElement(suite, "system-out").text = "\n".join(gate.notes)
    if answer.warnings:
        SubElement(suite, "system-err").text = "\n".join(map(printable, answer.warnings))


def _add_case(suite: Element, name: str, outcome: str, reason: str | None) -> None:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(name))
    if reason is not None:
        lines = [printable(line) for line in reason.split("\n")]
        SubElement(case, outcome, message=lines[0]).text = "\n".join(lines)
