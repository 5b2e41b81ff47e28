"""Feed one parser seeded, mutated input: python tests/fuzz/run.py PARSER --seconds 600

Only TensorQLError may come out, within the caps on time and memory. Each failure is printed with the
`--seed S --case N` that repeats it.
"""

import argparse
import io
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from fuzz_targets import TARGETS

from tensorql import TensorQLError
from tensorql.core import blob

CPU_SECONDS_PER_CASE = 20
SPARE_MEMORY = 2 << 30


class Hang(BaseException):
    pass


def cap_memory():
    if sys.platform == "linux":
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY,) * 2)


def fault_of(attempt, rng):
    """None if the case was read, "refused" for a clean error, else the exception that is at fault."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_CASE)
    try:
        return attempt(rng)
    except TensorQLError as error:
        cause = error
        while cause is not None and not isinstance(cause, MemoryError):
            cause = cause.__cause__ or cause.__context__
        return cause or (str(error) and "refused")
    except (Exception, Hang) as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def hang(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parser", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cases", type=int, help="stop after this many, whatever the time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this one")
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, hang)
    blob._CLOCK_TICK = (
        0  # Every file here is brand new, and waiting for it to settle would take most of the run.
    )
    faults, n_read, n_cases = set(), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            attempt = TARGETS[options.parser](Path(folder))
        warnings.filterwarnings("error", module="tensorql")
        cap_memory()
        deadline = time.monotonic() + options.seconds
        for case in count() if options.case is None else [options.case]:
            if case == options.cases or (options.cases is None and time.monotonic() > deadline):
                break
            fault = fault_of(attempt, random.Random(f"{options.seed} {case}"))
            n_cases, n_read = n_cases + 1, n_read + (fault is None)
            if isinstance(fault, BaseException):
                frame = traceback.extract_tb(fault.__traceback__)[-1]
                if (place := (type(fault), frame.filename, frame.lineno)) not in faults:
                    faults.add(place)
                    print(
                        f"--seed {options.seed} --case {case}",
                        *traceback.format_exception(fault, limit=-4),
                        sep="\n",
                    )
    print(f"{options.parser}: {n_cases} cases, {n_read} accepted, {len(faults)} faults")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
