"""Ctrl-C waits for an import to end. A package left half imported would break every later statement."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY_SECONDS = 0.01


def _interrupt(number: int, frame: FrameType | None) -> None:
    files = (caller.f_code.co_filename for caller, _ in walk_stack(frame))
    if "<frozen importlib._bootstrap>" not in files:
        raise KeyboardInterrupt
    signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)


@contextmanager
def imports_finishing() -> Iterator[None]:
    before = {number: signal.signal(number, _interrupt) for number in (signal.SIGALRM, signal.SIGINT)}
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
