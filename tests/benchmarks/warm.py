"""Times work inside one process that has started up: python warm.py ROUNDS WORK...

Each WORK is a function of peers.py or a key of `STATEMENTS`, run on the current folder. They take
turns, after one uncounted round that imports and compiles. It prints the median seconds of each, as JSON.
"""

import json
import statistics
import sys
import time
from functools import partial

import peers
from harness import warm

REF, ACT, CLOSE = "ref.safetensors", "act.safetensors", "close.safetensors"
FILES = {"ref": REF, "act": ACT, "close": CLOSE, "copy": "copy.safetensors"}
STATEMENTS = {
    "diff": "diff $ref $act",
    "diff of close tensors": "diff $ref $close",
    "diff of equal tensors": "diff $ref $copy",
    "n_mismatch": "diff $ref $act select n_mismatch",
    "max_row_rel_l2": "diff $ref $act select max_row_rel_l2",
    "top1": "diff $ref $act select top1",
    "kl": "diff $ref $act select kl",
    "quantile_abs": "diff $ref $act select quantile_abs(0.99)",
    "select *": "diff $ref $act select *",
    "per axis 0": "diff $ref $act per axis 0",
    "per axis -1": "diff $ref $act per axis -1",
    "hist": "hist $ref $act",
    "heatmap": "heatmap $ref $act",
    "worst": "worst $ref $act",
    "x * 2": "diff $ref ($act | map '*' to x * 2)",
    "why": "why $ref $act",
}
PAUSE = 0.05  # OpenMP's threads spin for a while after their work, which would slow whatever comes next.


def statement(name):
    """On a new connection, which has nothing cached."""
    import tensorql as tql

    files = {key: path for key, path in FILES.items() if f"${key}" in STATEMENTS[name]}
    with tql.connect() as db:
        (result,) = db.execute(STATEMENTS[name], **files)
        if "close" in files:
            assert {row["status"] for row in result} == {"close"}
        if "copy" in files:
            assert {row["status"] for row in result} == {"equal"}


def main(rounds, *names):
    works = {
        n: partial(statement, n) if n in STATEMENTS else partial(getattr(peers, n), REF, ACT) for n in names
    }
    seconds = {name: [] for name in names}
    warm(FILES.values())
    for _ in range(int(rounds) + 1):
        for name, work in works.items():
            time.sleep(PAUSE)
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    print(json.dumps({name: statistics.median(runs[1:]) for name, runs in seconds.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
