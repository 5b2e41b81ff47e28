"""The line editor has keys, a history, and a rule for when a statement is complete."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import CompleteEvent, Completer, ThreadedCompleter, get_common_complete_suffix
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import ColorDepth

from tensorql.core.errors import TensorQLError
from tensorql.core.secrets import without_secrets
from tensorql.language.parser import UnfinishedError, parse
from tensorql.shell.lexer import STYLE, StatementLexer

PROMPT = "tql> "
CONTINUATION = "  .. "
SHELL_COMMAND = re.compile(r"\s*[.\\]?(help|\?|quit|exit|q|clear)(?:\s+([^;\n]*?))?[\s;]*", re.IGNORECASE)


class _History(FileHistory):
    """Only the shell in which a statement was typed recalls its secrets."""

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk costs the history, not the shell.
            super().store_string(without_secrets(string))


def open_history() -> History:
    """Open the history. It is kept in memory where its file cannot be written, as in a read-only home."""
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
    if SHELL_COMMAND.fullmatch(text) or text.strip().lower() == "plot":
        return False
    last_line = text.rpartition("\n")[2]
    if not last_line.strip():
        return False
    try:
        parse(text)
    except TensorQLError as error:
        return isinstance(error, UnfinishedError)
    return False


def _keys(completer: Completer) -> KeyBindings:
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

    @keys.add("tab", filter=~is_searching)
    def tab(event: KeyPressEvent) -> None:
        """Fill in what is certain, then go through the menu. The stock Tab is lost after fast typing."""
        buffer = event.current_buffer
        menu = event.current_buffer.complete_state
        if menu and menu.current_completion:
            buffer.complete_next()
            return
        found = list(completer.get_completions(buffer.document, CompleteEvent(completion_requested=True)))
        if len(found) == 1:
            buffer.apply_completion(found[0])
        elif certain := get_common_complete_suffix(buffer.document, found):
            buffer.insert_text(certain)
        elif menu:
            buffer.complete_next()
        else:
            buffer.start_completion()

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
        key_bindings=_keys(completer),
        enable_open_in_editor=True,
        enable_suspend=True,
        tempfile_suffix=".tql",
        reserve_space_for_menu=6,
    )
