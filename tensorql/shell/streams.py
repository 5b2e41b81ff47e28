"""Standard input and output may have any encoding, be closed early, or be no terminal."""

from __future__ import annotations

import io
import json
import os
import sys
from typing import TextIO

from tensorql.core.errors import TensorQLError, os_errors, printable
from tensorql.core.secrets import without_secrets
from tensorql.output.text.screen import Screen

_ASCII_DRAWING = dict(zip("─│┌┐└┘…·█▓▒░▏▎▍▌▋▊▉▁▂▃▄▅▆▇", "-|++++~.#*+:|||####__--==#"))
_MAX_SCRIPT_BYTES = 8 << 20  # More than the longest script takes in any encoding.


def prepare_streams(for_programs: bool) -> None:
    """Make every character printable. Output for programs is UTF-8 whatever the locale."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            encoding = "utf-8" if for_programs and name == "stdout" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def screen_of(stream: TextIO) -> Screen:
    is_terminal = stream.isatty()
    wants_color = is_terminal and os.environ.get("TERM") != "dumb"
    color = not os.environ.get("NO_COLOR") and (wants_color or bool(os.environ.get("FORCE_COLOR")))
    return Screen((os.get_terminal_size(stream.fileno()).columns or 80) if is_terminal else None, color)


def _drawable(text: str, stream: TextIO) -> str:
    """Return `text` with ASCII in place of the lines and bars that the stream cannot encode."""
    for character, substitute in _ASCII_DRAWING.items():
        if not character.encode(stream.encoding or "utf-8", "ignore"):
            text = text.replace(character, substitute)
    return text


def write_line(stream: TextIO, text: str) -> None:
    """When the reader has left, as `head` does, the script still runs on to its verdict."""
    try:
        stream.write(_drawable(text, stream) + "\n")
        stream.flush()
    except OSError as error:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError) and stream is not sys.stderr:
            raise TensorQLError(f"cannot write the output: {error.strerror}") from error


def warn(message: str) -> None:
    lines = screen_of(sys.stderr).wrap(printable(message), len("warning: "))
    _complain("warning", "yellow", "\n".join(lines).lstrip())


def report_error(error: Exception) -> None:
    """A user's mistake gets its message. Anything else is a bug, and gets a traceback too."""
    if isinstance(error, TensorQLError):
        _complain("error", "alarm", str(error))
    elif isinstance(error, MemoryError):
        _complain("error", "alarm", "out of memory; try fewer --workers, or set a --memory budget")
    else:
        import traceback

        write_line(sys.stderr, without_secrets("".join(traceback.format_exception(error)).rstrip()))
        _complain("error", "alarm", "this is a bug in TensorQL; please report it with the lines above")


def _complain(kind: str, style: str, text: str) -> None:
    write_line(sys.stderr, f"{screen_of(sys.stderr).paint(f'{kind}:', style)} {text}")


def read_script(path: str) -> str:
    """Return the text of a file, or of standard input for `-`."""
    with os_errors(f"read '{path}'"):
        if path == "-":
            data = sys.stdin.buffer.read(_MAX_SCRIPT_BYTES) if sys.stdin else b""
        else:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(_MAX_SCRIPT_BYTES)
    name = "the input" if path == "-" else f"'{path}'"
    text = _decoded(data, name)
    if "\0" in text:
        hint = "to compare files of tensors: tensorql diff REF ACT"
        raise TensorQLError(f"{name} is not a script: it holds binary data", hints=[hint])
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def _decoded(data: bytes, name: str) -> str:
    # JSON's rule for telling UTF-8, UTF-16 and UTF-32 apart fits any text that starts in ASCII.
    # A statistical detector takes some short Windows-1252 scripts for UTF-16.
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        if b"\0" not in data:
            warn(f"{name} is not UTF-8, so it is read as Windows-1252")
        return data.decode("cp1252", "replace")
