"""This module decides when compiled code is used. Importing it does not load LLVM.

Every routine has a numpy form. Compiling one takes about as long as numpy takes for `BREAK_EVEN` elements, so
the `kernel` setting `auto` compiles for that much work or more. `numpy` never compiles, and `compiled` always
does. Once the compiler has failed, nothing more is compiled in this process.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import DType
from tensorql.core.records import dataclass

BREAK_EVEN = 1 << 25
_LEAST_CALL = BLOCK // 2  # For fewer elements, calling a routine costs about what it saves.

_setting = ContextVar("kernel", default="auto")


class CompilerError(Exception):
    """LLVM cannot be loaded, or cannot make code that runs here. The caller goes on with numpy."""


@dataclass
class _Process:
    """Compiled code belongs to the process, and so does what is known of its cost."""

    n_elements: int = 0
    """`n_elements` counts the work so far that compiled code could have done."""
    failure: str | None = None
    has_warned: bool = False


_process = _Process()


@contextmanager
def kernel_setting(setting: str) -> Iterator[None]:
    """Have this thread obey a value of the `kernel` setting."""
    token = _setting.set(setting)
    try:
        yield
    finally:
        _setting.reset(token)


def compiles_job(setting: str, n_elements: int) -> bool:
    """Tell whether a scan or an ingest of this size uses the kernels.

    They sum in another order than numpy does. The job's own size decides, so that its last bits do not depend
    on what ran before it.
    """
    compiles = _decide(setting, n_elements >= BREAK_EVEN)
    if compiles:
        _process.n_elements += n_elements
    return compiles


def is_worthwhile(n_elements: int) -> bool:
    """Tell whether to use a routine that gives the same bits as its numpy form.

    Its caller does not know the size of the job, so the calls so far stand in for that.
    """
    is_large = n_elements >= _LEAST_CALL
    if is_large:
        _process.n_elements += n_elements
    return _decide(_setting.get(), is_large and _process.n_elements >= BREAK_EVEN)


def decodable(dtype: DType) -> bool:
    """Tell whether routines can read a type. float8_e8m0fnu has no zero to pad a vector with."""
    return dtype.kind != "complex" and dtype.name != "float8_e8m0fnu"


def _decide(setting: str, pays_off: bool) -> bool:
    if setting == "numpy" or _process.failure is not None:
        return False
    return setting == "compiled" or pays_off


@contextmanager
def using_compiler() -> Iterator[None]:
    """Turn whatever LLVM raises into a `CompilerError`, and remember that it failed."""
    if _process.failure is not None:
        raise CompilerError(_process.failure)
    try:
        yield
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        _process.failure = f"{type(error).__name__}: {first_line}"
        raise CompilerError(_process.failure) from error


def compiler_warnings() -> list[str]:
    """Return a warning the first time that this is called after the compiler has failed."""
    if _process.failure is None or _process.has_warned:
        return []
    _process.has_warned = True
    return [f"kernels cannot be compiled here, so numpy does the work, more slowly ({_process.failure})"]
