"""Times whole processes, in turns, so that a slow spell of the machine falls on every one alike."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

MIB = 1 << 20
TENSORQL = [sys.executable, "-m", "tensorql"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mib: float


def timed(command, codes=(0,), errors=None):
    """A child's peak RSS starts from its parent's, so the caller must stay small."""
    installed = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=installed) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    assert os.waitstatus_to_exitcode(status) in codes, command
    peak = usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)


def warm(command):
    """Read the files that the command names. A virtual machine may have dropped them while they lay idle."""
    buffer = bytearray(MIB)
    for name in filter(os.path.isfile, os.listdir()):
        if any(name == word or f"'{name}'" in word or f" {name} " in word for word in command):
            with open(name, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def interleaved(commands, rounds, before=warm, codes=(0,), warm_up=True):
    """Each command's median times and largest peak. A first, uncounted round fills the caches."""
    runs = {name: [] for name in commands}
    for _ in range(rounds + warm_up):
        for name, command in commands.items():
            before(command)
            runs[name].append(timed(command, codes))
    return {name: _typical(costs[warm_up:]) for name, costs in runs.items()}


def _typical(costs):
    seconds, cpu_seconds = (
        statistics.median(getattr(c, clock) for c in costs) for clock in ("seconds", "cpu_seconds")
    )
    return Cost(seconds, cpu_seconds, max(c.peak_mib for c in costs))


def evict(*paths):
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def script(name, *arguments):
    """The command that runs a function of a script in this folder."""
    return [
        sys.executable,
        os.path.join(os.path.dirname(os.path.abspath(__file__)), name),
        *map(str, arguments),
    ]
