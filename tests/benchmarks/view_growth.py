"""CPU time of `list` on a view with ten times as many steps and tensors. It may be 12 times as much."""

import sys
import time

import numpy as np
from run import missed, row

import tensorql as tql

SMALL, ROUNDS = 500, 3
FOR_EACH_TENSOR = {
    "exact renames": "rename 'l.{0}.w' to 'v.{0}'",
    "renames with a star": "rename 'l.{0}.*' to 'v.{0}.*'",
    "maps": "map 'l.{0}.w' to x * 2",
    "derives and skips": "derive 'v.{0}' from tensor('l.{0}.w')[1:] | skip 'l.{0}.w'",
    "splits": "split 'l.{0}.w' into 'q.{0}', 'k.{0}' axis 0",
}
FOR_ALL = {
    "tensors, 3 steps": "map '*' to x + 1 | stack 'l.{n}.w' to 'w' axis 0 | unstack 'w' to '{n}' axis 0"
}


def seconds(steps, count):
    tensors = {f"l.{at}.w": np.ones(4, np.float32) for at in range(count)}
    started = time.process_time()
    tql.connect().query(f"list ($tensors | {steps})", tensors=tensors)
    return time.process_time() - started


def main():
    for name, step in (FOR_EACH_TENSOR | FOR_ALL).items():
        scripts = {
            count: step if name in FOR_ALL else " | ".join(map(step.format, range(count)))
            for count in (SMALL, 10 * SMALL)
        }
        rounds = [[seconds(steps, count) for count, steps in scripts.items()] for _ in range(ROUNDS)]
        small, large = np.median(rounds, axis=0)
        row(f"{name}, {10 * SMALL:,} / {SMALL}", large / small, "<= 12", f"{large:.2f} s; {small:.2f} s")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
