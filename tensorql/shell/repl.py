"""This is the interactive shell."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress

import click

from tensorql import __version__
from tensorql.core.errors import TensorQLError, printable, some_of
from tensorql.language.grammar import QUERY_VERBS
from tensorql.language.parser import follow_up_hints
from tensorql.shell.completer import StatementCompleter
from tensorql.shell.help import help_text
from tensorql.shell.interrupts import imports_finishing
from tensorql.shell.prompt import SHELL_COMMAND, line_editor
from tensorql.shell.shell import Shell
from tensorql.shell.streams import report_error, screen_of, write_line


class Repl:
    def __init__(self, session: Shell, parameters: Mapping[str, object]) -> None:
        self._session = session
        self._parameters = parameters
        self._last_query = ""
        self._completer = StatementCompleter(session.db._state)
        self._editor = line_editor(self._completer, screen_of(sys.stdout).color)
        session.print = page
        session.db.execute("set eager_metrics = true")

    def loop(self) -> None:
        if not self._session.quiet:
            self._greet()
        while True:
            try:
                text = self._editor.prompt()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            try:
                with imports_finishing():
                    self._obey(text)
            except click.exceptions.Exit:
                return
            except KeyboardInterrupt:
                write_line(sys.stderr, "\rcancelled")
            except Exception as error:
                report_error(error)
            self._completer.forget()
            if text.strip():
                write_line(sys.stdout, "")

    def _greet(self) -> None:
        screen = screen_of(sys.stdout)
        advice = "Try: diff 'ref.safetensors' 'act.safetensors'"
        with suppress(TensorQLError):
            if names := self._session.db._state.names():
                advice = f"Snapshots: {printable(some_of(names, 6))}"
        lines = screen.wrap(f"TensorQL {__version__}. 'help' explains, Tab completes, Ctrl-D leaves.")
        lines += [screen.paint(line, "dim") for line in screen.wrap(advice)]
        write_line(sys.stdout, "\n".join(lines))

    def _obey(self, text: str) -> None:
        command = SHELL_COMMAND.fullmatch(text)
        if command is None:
            self._run(text)
        elif command[1].lower() in ("help", "?"):
            page(help_text(command[2] or "", screen_of(sys.stdout)))
        elif command[1].lower() == "clear":
            click.clear()
        else:
            raise click.exceptions.Exit

    def _run(self, text: str) -> None:
        try:
            for answer in self._session.run(text, self._parameters):
                is_query = answer.statement in (*QUERY_VERBS, "from") and "\n" not in answer.text
                self._last_query = answer.text if is_query else self._last_query
        except TensorQLError as error:
            starts_badly = error.span and (error.span.start == 0 or text.lower().startswith("plot"))
            has_suggestion = any(hint.startswith("try:") for hint in error.hints)
            if self._last_query and starts_badly and not has_suggestion:
                error.hints = tuple(follow_up_hints(self._last_query, text)) or error.hints
            raise


def page(text: str) -> None:
    """Print `text`, through `$PAGER` if it is taller than the terminal."""
    if not sys.stdout.isatty() or text.count("\n") + 1 < shutil.get_terminal_size().lines:
        write_line(sys.stdout, text)
        return
    os.environ.setdefault("LESS", "FRX")  # Keep colours, and leave the last page on the screen.
    click.echo_via_pager(text)
