"""Start-up time, as ratios to `python -c "import numpy"`: python tests/benchmarks/startup.py [ROUNDS]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import interleaved
from safetensors.numpy import save_file

BASE, HELP, DIFF = "import numpy", "tensorql --help", "diff of two 1 MiB files"
TARGETS = {HELP: 2, DIFF: 2.5}


def main(rounds):
    rng = np.random.default_rng(0)
    tensorql = str(Path(sys.executable).with_name("tensorql"))
    with TemporaryDirectory() as folder:
        paths = [f"{folder}/{side}.safetensors" for side in ("ref", "act")]
        for path in paths:
            save_file({f"layers.{n}.w": rng.standard_normal((128, 128), np.float32) for n in range(16)}, path)
        commands = {
            BASE: [sys.executable, "-c", "import numpy"],
            HELP: [tensorql, "--help"],
            DIFF: [tensorql, "diff", *paths],
        }
        costs = interleaved(commands, rounds, codes=(0, 1))
    ratios = {name: cost.seconds / costs[BASE].seconds for name, cost in costs.items()}
    print(f"{'':26}{'seconds':>8}{'ratio':>8}{'CPU ratio':>11}{'target':>8}")
    for name, cost in costs.items():
        cpu_ratio = cost.cpu_seconds / costs[BASE].cpu_seconds
        print(f"{name:26}{cost.seconds:8.3f}{ratios[name]:8.2f}{cpu_ratio:11.2f}{TARGETS.get(name, ''):>8}")
    return int(any(ratios[name] > target for name, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 15))
