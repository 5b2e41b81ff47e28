"""Runs the `tensorql` command, in this process or in a new one."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from tensorql.shell.cli import exit_code

TENSORQL = [sys.executable, "-m", "tensorql"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def tensorql(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = exit_code([str(argument) for argument in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


def tensorql_process(*arguments, input=b"", **options):
    done = subprocess.run([*TENSORQL, *arguments], input=input, capture_output=True, timeout=120, **options)
    return Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())
