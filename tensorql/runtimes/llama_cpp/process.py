"""This is the parent's end of the process that `engine.py` runs."""

from __future__ import annotations

import mmap
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Pipe
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from tensorql.core.errors import TensorQLError, os_errors

_LOG_LINES = 3
_COMPLAINT = re.compile(r"^(?:/\S*/)?(.*(?:error|failed|terminate called|what\(\)|\.c\w*:[0-9]+: ).*)", re.M)
"""An assertion starts with the folder in which the library was built, which says nothing."""
_ENVIRONMENT = {
    # An assertion would start a debugger, and idle threads would spin while the parent works.
    "GGML_NO_BACKTRACE": "1",
    "OMP_WAIT_POLICY": "passive",
}


class EngineProcess:
    def __init__(self, library: Path, model: str) -> None:
        self._what = f"llama.cpp ({library}) cannot run '{model}'"
        self._connection, childs_end = Pipe()
        with os_errors("start llama.cpp"), childs_end:
            self._log = TemporaryFile()  # noqa: SIM115
            self._shared_file = TemporaryFile()  # noqa: SIM115
            descriptors = childs_end.fileno(), self._shared_file.fileno()
            script = Path(__file__).with_name("engine.py")
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", script, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                env=_ENVIRONMENT | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the parent, which then ends the child.
            )

    def share(self, size: int) -> mmap.mmap:
        """Return memory that the child reads tensors into, and writes them from."""
        with os_errors("share memory with llama.cpp in the folder that TMPDIR names"):
            self._shared_file.truncate(size)
            shared = mmap.mmap(self._shared_file.fileno(), size)
        self.ask("share", size)
        return shared

    def ask(self, *command: Any, at_pause: Callable[..., None] | None = None) -> Any:
        """Have the child carry out a method of `Engine`, and return its result."""
        logged = os.fstat(self._log.fileno()).st_size
        kind, answer = self._exchange(command, logged)
        while kind == "paused" and at_pause:
            at_pause(*answer)
            kind, answer = self._exchange(("resume",), logged)
        if kind == "failed":
            raise self._error(answer, logged)
        return answer

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        for file in (self._connection, self._log, self._shared_file):
            file.close()

    def _exchange(self, command: tuple[Any, ...], logged: int) -> Any:
        try:
            self._connection.send(command)
            return self._connection.recv()
        except (EOFError, OSError):
            code = self._child.wait()
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
            raise self._error(f"it crashed with {how}", logged) from None

    def _error(self, cause: str, logged: int) -> TensorQLError:
        """llama.cpp says what is wrong in its log. Only what came after `logged` bytes is of this command."""
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), size - logged, logged).decode(errors="replace")
        complaints = [line.strip() for line in _COMPLAINT.findall(text) if " - kv " not in line]
        said = f". Its log says: {'; '.join(complaints[:_LOG_LINES])}" if complaints else ""
        return TensorQLError(f"{self._what}: {cause}{said}")
