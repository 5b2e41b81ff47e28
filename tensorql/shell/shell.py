"""The command line and the REPL share a shell, which is a connection whose answers are printed."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.connection import connect
from tensorql.core.errors import TensorQLError, printable
from tensorql.language import ast
from tensorql.output.files import check_report_path, write_report
from tensorql.output.formats import render
from tensorql.output.progress import ProgressBar
from tensorql.output.summary import verdict
from tensorql.output.text.terminal import draw_answer
from tensorql.shell.streams import screen_of, warn, write_line
from tensorql.statements.outputs import ProtectedPaths
from tensorql.statements.script import run_script, statements_of, with_parameters

Script = str | Callable[[], ast.Statement]
"""A script is text, or builds one statement. Building can fail, and a report must then say so."""

Report = tuple[str, str | None]
"""A report is a path, and the extension that it is taken to have."""

_HELP = re.compile(r"\s*[.\\]?help(?:[ \t]+([\w ]*\w))?[\s;]*", re.IGNORECASE)
_STDIN = "/dev/stdin"  # A script that is redirected from a file is that file.
_REUSED = "note: this reuses what was read earlier; to read the files again: set shortcuts = false"


class Shell:
    def __init__(
        self, format: str = "table", quiet: bool = False, strict: bool = False, **connection_options: Any
    ) -> None:
        self.format = format
        self.quiet = quiet
        self.db = connect(**connection_options)
        self.db._state.change("strict", strict)
        self.print: Callable[[str], None] = lambda text: write_line(sys.stdout, text)
        self._progress = ProgressBar()
        self._wants_gap = False
        self._has_printed = False
        if sys.stderr.isatty() and not quiet:
            self.db._state.executor.progress = self._progress

    def close(self) -> None:
        self.db.close()

    def run(
        self, script: Script, parameters: Mapping[str, object], origin: str | None = None
    ) -> Iterator[Answer]:
        """Print each statement's answer as it finishes, and the verdict after the last."""
        state = self.db._state
        statements = _statements(script, parameters, origin)
        answers = run_script(state, statements, parameters, script_file=origin or _STDIN, may_reuse=True)
        yield from self._shown(answers)

    def _shown(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        self._wants_gap = False
        self._has_printed = False
        gates: list[Answer] = []
        n_answers = 0
        try:
            for answer in answers:
                self._progress.close()
                n_answers += 1
                if answer.gate:
                    gates.append(answer)
                yield answer
                self._show(answer)
                self._tell_of_reuse()
        finally:
            self._progress.close()
        if gates:
            self._show_verdict(gates, is_alone=n_answers == 1)

    def run_script(
        self,
        script: Script,
        parameters: Mapping[str, object],
        origin: str | None = None,
        reports: Sequence[Report] = (),
        title: str | None = None,
    ) -> int:
        """Run, write the reports, and return the exit code."""
        if isinstance(script, str) and (asked := _HELP.fullmatch(script)) and not reports:
            from tensorql.shell.help import help_text

            self.print(help_text(asked[1] or "", screen_of(sys.stdout)))
            return 0
        if reports:
            _check_reports(reports, self._protected_paths(script, parameters, origin or _STDIN))
        return self._reported(self.run(script, parameters, origin), reports, title)

    def run_command(
        self,
        command: Callable[[], Answer],
        sources: Sequence[str],
        reports: Sequence[Report],
        title: str,
        output: str | None = None,
    ) -> int:
        """Do the same for a command that is no statement. It reads `sources`, and may write an `output`."""
        protected = ProtectedPaths(self.db._state, sources=list(sources))
        if output:
            protected.check_report(output)
            protected.exports.append(output)
        _check_reports(reports, protected)
        return self._reported(self._shown(run() for run in [command]), reports, title)

    def _reported(self, running: Iterator[Answer], reports: Sequence[Report], title: str | None) -> int:
        answers: list[Answer] = []
        outcomes: list[bool | None] = []
        try:
            for answer in running:
                outcomes.append(answer.passed)
                if reports:
                    answers.append(answer)
            self._check_was_judged(outcomes, reports)
        except (Exception, KeyboardInterrupt) as error:
            # An earlier run's report must not be left to pass for this one's.
            for path, extension in reports:
                with suppress(TensorQLError):
                    reason = str(error) or "interrupted"
                    write_report(answers, path, extension=extension, title=title, error=reason)
            raise
        for path, extension in reports:
            write_report(answers, path, extension=extension, title=title)
            self._note(f"wrote {printable(path)}")
        return int(False in outcomes)

    def _protected_paths(self, script: Script, parameters: Mapping[str, object], file: str) -> ProtectedPaths:
        """Reports are written even for a script that does not parse."""
        try:
            return ProtectedPaths.of(self.db._state, _statements(script, parameters), parameters, file)
        except TensorQLError:
            text = script if isinstance(script, str) else ""
            return ProtectedPaths.of_unparsed(self.db._state, text, parameters, file)

    def _tell_of_reuse(self) -> None:
        cache = self.db._state.cache
        if cache.was_reused:
            screen = screen_of(sys.stderr)
            write_line(sys.stderr, "\n".join(screen.paint(line, "dim") for line in screen.wrap(_REUSED)))
        cache.was_reused = False

    def _check_was_judged(self, outcomes: Sequence[bool | None], reports: Sequence[Report]) -> None:
        """Raise if nothing was judged, since exit code 0 reads as a pass."""
        if not outcomes:
            hint = "a comment runs to the end of its line; were the lines joined?"
            raise TensorQLError("the script has no statements", hints=[hint])
        if all(outcome is None for outcome in outcomes):
            if self.db._state.settings["strict"]:
                hint = "add an 'expect', or write 'with strict = true' to only see the rows"
                raise TensorQLError("the script has no gate, which strict mode needs", hints=[hint])
            if any((extension or path).lower().endswith(".xml") for path, extension in reports):
                warn("no statement has an 'expect', so the JUnit report judges nothing")

    def _show(self, answer: Answer) -> None:
        is_confirmation = answer.message is not None and answer.statement != "explain"
        if is_confirmation and self.format != "json" and (self.quiet or self.format != "table"):
            self._note(render(answer, "table"))
        elif self.format == "table":
            self._emit(draw_answer(answer, screen_of(sys.stdout)), is_block=not is_confirmation)
        else:
            self._emit([render(answer, self.format)])
        is_drawn = self.format == "table" and answer.summary.located
        for warning in () if is_drawn else answer.warnings:
            warn(warning)

    def _show_verdict(self, gates: list[Answer], is_alone: bool) -> None:
        if self.format in ("json", "csv"):
            if not all(answer.passed for answer in gates):
                screen = screen_of(sys.stderr)
                self._note(verdict(gates, screen.width, screen.color))
        elif self.format == "table" and not is_alone:
            screen = screen_of(sys.stdout)
            self._emit([verdict(gates, screen.width, screen.color)])
        elif len(gates) > 1:
            from tensorql.output.markdown import markdown_verdict

            self._emit([markdown_verdict(gates)])

    def _emit(self, parts: list[str], is_block: bool = True) -> None:
        """A blank line goes before and after each block."""
        gap = self.format != "json" and self._has_printed and (is_block or self._wants_gap)
        for number, text in enumerate(filter(None, parts)):
            self.print("\n" + text if gap and number == 0 else text)
            self._has_printed = True
            self._wants_gap = is_block

    def _note(self, text: str) -> None:
        if text and not self.quiet:
            write_line(sys.stderr, text)


def _check_reports(reports: Sequence[Report], protected: ProtectedPaths) -> None:
    for path, extension in reports:
        protected.check_report(path)
        check_report_path(path, extension)


def _statements(
    script: Script, parameters: Mapping[str, object], origin: str | None = None
) -> list[ast.Statement]:
    if isinstance(script, str):
        return statements_of(script, parameters, origin)
    return [with_parameters(script(), parameters)]
