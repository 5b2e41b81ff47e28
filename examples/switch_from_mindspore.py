"""Watchpoints over a MindSpore dump folder, with the two JSON records of its offline debugger."""

import json
from tempfile import TemporaryDirectory

import numpy as np

import tensorql as tql
from tensorql.compat import mindspore

with TemporaryDirectory() as folder, tql.connect(f"{folder}/runs.zarr") as db:
    # A stand-in for a training run whose weights jump at step 2.
    with db.writer("training") as writer:
        for step, scale in enumerate([1.0, 1.01, 2.0]):
            writer.add("Conv2D.conv1-op12.output.0", np.float32([1, -2]) * scale, step=step)
    db.execute("export training to $dump with format='mindspore'", dump=f"{folder}/dump")

    db.execute("let run = $dump", dump=f"{folder}/dump")
    hits = db.query("watch run for has_nan, change_too_large(abs_mean_update_ratio_gt=0.1) where step > 0")
    print(hits)
    print(json.dumps(mindspore.watchpoint_records(hits), indent=2))
    print(json.dumps(mindspore.tensor_record(db["run[step=2]"]["Conv2D.conv1-op12.output.0"])))
