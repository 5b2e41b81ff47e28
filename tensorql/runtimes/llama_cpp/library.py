"""The user's own build of llama.cpp is found here."""

from __future__ import annotations

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from tensorql.core.errors import TensorQLError

VARIABLE = "TENSORQL_LIBLLAMA"
_NAME = "libllama.dylib" if sys.platform == "darwin" else "libllama.so"
_FOLDERS = (".", "bin", "lib", "lib64", "build/bin")
"""A build, an installation and a checkout each keep the library in one of these."""
_HINTS = [
    f"set {VARIABLE} to {_NAME} or its folder, or put llama-cli on PATH",
    "a build has the library if it was made with -DBUILD_SHARED_LIBS=ON",
]


def find_library() -> Path:
    if given := os.environ.get(VARIABLE):
        path = Path(given).expanduser()
        if found := (path if path.is_file() else _under(path)):
            return found.absolute()
        raise TensorQLError(f"{VARIABLE} is '{given}', and there is no {_NAME} there", hints=_HINTS[1:])
    if program := shutil.which("llama-cli"):
        folder = Path(program).resolve().parent
        if found := _under(folder) or _under(folder.parent):
            return found
    package = find_spec("llama_cpp")
    if package and package.origin and (found := _under(Path(package.origin).parent)):
        return found
    raise TensorQLError(f"running a GGUF file needs llama.cpp, and {_NAME} was not found", hints=_HINTS)


def _under(folder: Path) -> Path | None:
    """An installation without headers may have only a name with a version, such as `libllama.so.0`."""
    return next((path for inner in _FOLDERS for path in sorted((folder / inner).glob(f"{_NAME}*"))), None)
