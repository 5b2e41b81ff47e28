"""A call that runs the user's models leaves them as they were, and gathers its warnings into its answer."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import field
from pathlib import Path

import numpy as np

from tensorql.answer.answer import Answer
from tensorql.connection import connect
from tensorql.core.records import dataclass
from tensorql.locate.runs import Runner
from tensorql.locate.tape import Tape
from tensorql.output.files import check_report_path, write_report
from tensorql.output.progress import ProgressBar
from tensorql.output.redaction import redacted
from tensorql.result import Result, result_of
from tensorql.runtimes.randomness import RandomState
from tensorql.runtimes.runtime import Arguments, Runtime

ReportPath = str | os.PathLike[str] | None
WRITTEN_LATER = Path()
"""As `into`, this says that the caller will write a report of the answer."""
Progress = Callable[[str, int, int], None]
"""It is told an activity, how much of that is done, and how much there is."""


@dataclass
class Work:
    runner: Runner
    progress: Progress
    into: ReportPath
    caught: list[warnings.WarningMessage]
    runtimes: list[Runtime] = field(default_factory=list)
    """`runtimes` are closed at the end, and restored if an error comes first."""
    started: float = field(default_factory=time.perf_counter)

    def result(self, answer: Answer) -> Result:
        ours = [each for each in self.caught if each.category is UserWarning]
        answer.warnings = list(dict.fromkeys(str(each.message) for each in ours))
        answer.summary.bytes_read = self.runner.bytes_read
        answer.summary.seconds = time.perf_counter() - self.started
        answer = redacted(answer)
        if self.into is not None and self.into is not WRITTEN_LATER:
            write_report([answer], self.into)
        return result_of(self.runner.session, answer)


@contextmanager
def running(into: ReportPath, usual_runs: int = 0) -> Iterator[Work]:
    """The progress bar expects `usual_runs`, and makes room for more as they come."""
    if into is not None and into is not WRITTEN_LATER:
        check_report_path(into)
    random_state = RandomState()
    with ExitStack() as stack:
        session = stack.enter_context(connect(os.devnull))._state
        tape = stack.enter_context(closing(Tape()))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        stack.enter_context(np.errstate(all="ignore"))
        warnings.simplefilter("always")
        progress = stack.enter_context(_progress())

        def announce(purpose: str, n_runs: int) -> None:
            progress(purpose, n_runs, max(usual_runs, n_runs + 2))

        work = Work(Runner(session, tape, Arguments((), {}), random_state, announce), progress, into, caught)
        try:
            yield work
            random_state.restore()
        except BaseException:
            # An interrupt may have come while a run was putting things back.
            for each in work.runtimes:
                each.restore()
            random_state.restore()
            raise
        finally:
            for each in work.runtimes:
                each.close()


def title_of(role: str, side: object) -> str:
    if isinstance(side, str | os.PathLike):
        return f"{role} ({os.fspath(side)})"
    return f"{role} ({getattr(side, '__name__', type(side).__name__)})"


@contextmanager
def _progress() -> Iterator[Progress]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda activity, done, total: None
        return
    with closing(ProgressBar(counts_bytes=False)) as bar:
        yield bar
