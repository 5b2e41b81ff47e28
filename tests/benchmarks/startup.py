"""Start-up time, as ratios to `python -c "import numpy"`: python tests/benchmarks/startup.py [ROUNDS]"""

import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

TENSORQL = str(Path(sys.executable).with_name("tensorql"))
COMMANDS = {  # Each with its exit code and its target.
    "import numpy": ([sys.executable, "-c", "import numpy"], 0, None),
    "tensorql --help": ([TENSORQL, "--help"], 0, 2),
    "diff of two 1 MiB files": ([TENSORQL, "diff", "ref.safetensors", "act.safetensors"], 1, 8),
}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command, code, folder):
    installed = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    wall, cpu = time.perf_counter(), cpu_seconds()
    done = subprocess.run(command, cwd=folder, env=installed, capture_output=True)
    assert done.returncode == code, done.stderr
    return time.perf_counter() - wall, cpu_seconds() - cpu


def main(rounds):
    rng = np.random.default_rng(0)
    samples = {name: [] for name in COMMANDS}
    with TemporaryDirectory() as folder:
        for side in ("ref", "act"):
            tensors = {f"layers.{n}.weight": rng.standard_normal((128, 128), np.float32) for n in range(16)}
            save_file(tensors, f"{folder}/{side}.safetensors")
        for _ in range(rounds + 1):
            for name, (command, code, _) in COMMANDS.items():
                samples[name].append(measure(command, code, folder))
    medians = {name: [statistics.median(clock) for clock in zip(*runs[1:])] for name, runs in samples.items()}
    base_wall, base_cpu = medians["import numpy"]
    print(f"{'':26}{'seconds':>8}{'ratio':>8}{'CPU ratio':>11}{'target':>8}")
    missed = False
    for name, (wall, cpu) in medians.items():
        target = COMMANDS[name][2]
        missed |= target is not None and wall / base_wall > target
        print(f"{name:26}{wall:8.3f}{wall / base_wall:8.2f}{cpu / base_cpu:11.2f}{target or '':>8}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 15))
