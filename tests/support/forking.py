"""Runs an action in a forked process, which can die or run out of disk at its nth write."""

import errno
import os
import signal
import traceback
import warnings
from itertools import count

from tensorql import TensorQLError

DONE, REFUSED, CRASHED, NEVER_REACHED, KILLED = 0, 2, 3, 4, -signal.SIGKILL
_ALLOCATING = ("open", "write", "pwrite", "mkdir", "link", "replace", "rename", "ftruncate", "fsync")
_FREEING = ("unlink", "rmdir")


def start(action):
    """Fork a process whose exit code is what `action` returns, `REFUSED` or `CRASHED`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Other tests leave idle threads behind.
        pid = os.fork()
    if pid:
        return pid
    code = CRASHED
    try:
        code = action() or DONE
    except TensorQLError:
        code = REFUSED
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def interrupted(action, step, fault):
    """`fault` is `kill`, which tears the write in hand, or `full`, which fails it and all later ones."""

    def child():
        steps = count()
        for name in _ALLOCATING + _FREEING:
            setattr(os, name, _faulty(name, getattr(os, name), steps, step, fault))
        action()
        return NEVER_REACHED if next(steps) <= step else DONE

    return finish(start(child))


def _faulty(name, real, steps, step, fault):
    def call(*args, **kwargs):
        if (name == "open" and not args[1] & os.O_CREAT) or next(steps) < step:
            return real(*args, **kwargs)
        if fault == "kill":
            if name in ("write", "pwrite"):
                real(args[0], args[1][: len(args[1]) // 2], *args[2:])
            os.kill(os.getpid(), signal.SIGKILL)
        if name in _FREEING:
            return real(*args, **kwargs)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return call
