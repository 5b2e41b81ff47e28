"""CPU time to draw 100,000 rows, against pandas: python tests/benchmarks/rendering.py"""

import random
import sys
import time
from pathlib import Path

import pandas

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.answers import diff_answer

from tensorql.output.formats import render


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


rng = random.Random(0)
names = [
    f"model.language_model.layers.{n // 100}.mlp.experts.{n % 100}.down_proj.weight" for n in range(100_000)
]
answer = diff_answer(names, [10 ** rng.uniform(-8, 0) for _ in names])
frame = pandas.DataFrame(answer.table)
for title, ours, theirs in [
    ("table, piped", lambda: render(answer, "table"), frame.to_string),
    ("table, 80 columns", lambda: render(answer, "table", 80, color=True), frame.to_string),
    ("json", lambda: render(answer, "json"), lambda: frame.to_json(orient="records")),
    ("csv", lambda: render(answer, "csv"), frame.to_csv),
    ("markdown", lambda: render(answer, "markdown"), None),
]:
    seconds = cpu_seconds(ours)
    print(f"{title:20}{seconds:6.2f} s", f"{seconds / cpu_seconds(theirs):6.2f}x pandas" if theirs else "")
