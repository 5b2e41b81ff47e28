"""Peak RSS against the budget, and CPU time for ten times the input.

python tests/benchmarks/memory.py [budgets] [best] [growth]
"""

import os
import sys
import time
from tempfile import TemporaryDirectory, TemporaryFile

from harness import timed
from run import FILES, TWO_GIB, make, missed, row, tensorql

ROUNDS = 3
BUDGETED = [
    ("float16", "1x3200x8192", "diff $ref $act per axis 1 order by rmse limit 1"),
    ("float32", "1x1152x4096", "stats $ref per axis 1 order by quantile(0.99) limit 1"),
    ("float32", "1x1152x4096", "diff $ref $act per axis 0 order by quantile_abs(0.99) limit 1"),
    ("float32", "1x1152x4096", "heatmap $ref $act with bins=500"),
    ("float32", "1x1152x4096", "worst $ref $act limit 100000"),
    ("float32", "1x500000x4", "diff $ref $act per axis 0 order by rmse limit 1"),
    (
        "float32",
        "1x500000x4",
        "let a = diff $ref $act per axis 0; let b = stats $ref per axis 0",
    ),
    ("float32", "100000x16x16", "diff $ref $act"),
    (
        "float32",
        "100000x16x16",
        "watch $ref for too_large(abs_mean_gt=0), too_small(min_lt=9)",
    ),
    ("float32", "30000x16x16", "why $ref $act"),
    ("float32", "2000x64x64", "why $ref ($act | rename 'layers.{n}.w' to 'blocks.{n}.kernel')"),
    ("bfloat16", "8x4096x8192", "why $ref $act"),
    ("bfloat16", "8x4096x8192", "worst $ref $act limit 100000"),
    ("bfloat16", "8x4096x8192", "peek $ref $act 'layers.0.w'[:12]"),
]


def within(statement, mib):
    """Under that budget, or under the one that its refusal names. A refusal must fit too."""
    refused = False
    while True:
        with TemporaryFile("w+") as errors:
            peak = timed([*tensorql(statement), "--memory", f"{mib}MiB"], (0, 2), errors).peak_mib
            errors.seek(0)
            message = errors.read()
        if "MiB would do" not in message or peak > mib:
            break
        refused = True
        mib = int(message.split("MiB would do")[0].split()[-1])
    assert "error:" not in message or peak > mib, message
    row(statement, peak, f"<= {mib}", "MiB, under the budget that its refusal names" if refused else "MiB")


def budgets():
    made = None
    for dtype, shape, statement in BUDGETED:
        if made != (made := (dtype, shape)):
            make("pair", dtype, shape)
        within(statement, 300)


def best():
    for dtype, shape, statement in (
        ("float32", "100000x16x16", "stats $ref order by quantile(0.5) limit 1"),
        ("bfloat16", TWO_GIB["bfloat16"], "diff $ref $act per axis -1 order by rmse limit 1"),
    ):
        make("pair", dtype, shape)
        row(statement, timed([*tensorql(statement), "--memory", "400MiB"]).peak_mib, "<= 400", "MiB")


def cpu_ratio(what, target, small, large):
    """Each of `small` and `large` is a script with its parameters."""
    import numpy as np

    import tensorql as tql

    def seconds(script, parameters):
        started = time.process_time()
        tql.connect().execute(script, **parameters)
        return time.process_time() - started

    seconds(*small)
    bottom, top = np.median([[seconds(*small), seconds(*large)] for _ in range(ROUNDS)], axis=0)
    row(what, top / bottom, target, f"{top:.2f} s; {bottom:.2f} s")


def growth():
    import numpy as np

    make("pair", "float32", "1000x2x2")
    gate = f"diff '{FILES[0]}' '{FILES[1]}' where name = 'layers.{{}}.w' expect max_abs < 1"
    scripts = ((";".join(map(gate.format, range(count))), {}) for count in (100, 1000))
    cpu_ratio("gates, 1,000 / 100", "<= 12", *scripts)
    values = np.random.default_rng(0).standard_normal(1152 * 4096, np.float32)

    def on(script, shape, share=1):
        part = values[: len(values) // share].reshape(shape)
        return script, {"r": part, "a": 2 * part}

    heatmap, rowwise = "heatmap $r $a", "diff $r $a select max_row_rel_l2"
    cpu_ratio(
        "heatmap, [1024, 512, 3, 3] / [1152, 4096]",
        "<= 2",
        on(heatmap, (-1, 4096)),
        on(heatmap, (-1, 512, 3, 3)),
    )
    for name, script in (("heatmap", heatmap), ("max_row_rel_l2", rowwise)):
        cpu_ratio(f"{name}, [10 N, 1] / [N, 1]", "<= 12", on(script, (-1, 1), 10), on(script, (-1, 1)))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        # A child's peak RSS starts from its parent's, so `growth`, which imports numpy, comes last.
        for section in (budgets, best, growth):
            if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                section()
    sys.exit(bool(missed))
