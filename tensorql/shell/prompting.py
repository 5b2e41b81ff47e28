"""The line editor: its keys, its history, and when a statement is complete."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import Completer, ThreadedCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import ColorDepth

from tensorql.errors import TensorQLError
from tensorql.language.parser import UnfinishedError, parse
from tensorql.shell.highlighting import STYLE, StatementLexer

PROMPT, CONTINUATION = "tql> ", "  .. "
SHELL_COMMAND = re.compile(r"\s*[.\\]?(help|\?|quit|exit|q|clear)(?:\s+([^;\n]*?))?[\s;]*", re.IGNORECASE)


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk costs the history, not the shell.
            super().store_string(string)


def open_history() -> History:
    """Kept in memory where its file cannot be written, as in a read-only home."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = os.path.abspath(os.environ.get("TENSORQL_HISTORY") or os.path.join(state, "tensorql", "history"))
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError:
        return InMemoryHistory()
    return _History(path)


def is_unfinished(text: str) -> bool:
    """Enter on a blank last line gives up waiting, so that the error can be seen."""
    if SHELL_COMMAND.fullmatch(text) or not text.rpartition("\n")[2].strip():
        return False
    try:
        parse(text)
    except TensorQLError as error:
        return isinstance(error, UnfinishedError)
    return False


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def enter(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
        elif is_unfinished(buffer.text):
            buffer.cursor_position += buffer.document.get_end_of_line_position()
            buffer.newline()
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline()

    return keys


def line_editor(completer: Completer, color: bool) -> PromptSession[str]:
    return PromptSession(
        [("class:prompt", PROMPT)],
        prompt_continuation=CONTINUATION,
        multiline=True,
        lexer=StatementLexer(),
        style=STYLE,
        color_depth=None if color else ColorDepth.MONOCHROME,
        completer=ThreadedCompleter(completer),
        history=open_history(),
        auto_suggest=AutoSuggestFromHistory(),
        key_bindings=_keys(),
        enable_open_in_editor=True,
        enable_suspend=True,
        tempfile_suffix=".tql",
        reserve_space_for_menu=6,
    )
