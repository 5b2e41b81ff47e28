"""Converts three real models at random, plants faults in half, and scores `why`. Exits 1 on a missed target.

    python tests/benchmarks/why_conversions.py [--conversions 102] [--seed 7000] [--layers 4] [--words 512]

Each conversion has a seed of its own, counted from `--seed`. Seeds below 7000 were used for tuning.
A row's fix works if the joined fix, pasted into `diff`, leaves the residual that the row states, and that is
below 0.5.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from huggingface_hub import hf_hub_download
from support.conversions import LAYER, convert

import tensorql as tql
from tensorql.output.formats import render

MODELS = {
    "HuggingFaceTB/SmolLM2-135M": {"head": 64, "groups": 3},
    "sentence-transformers/all-MiniLM-L6-v2": {"head": 32, "groups": 12},
    "timm/resnet18.a1_in1k": {},
}
TARGET, MAX_LINES, MAX_STEPS, WIDTH = 0.95, 60, 3, 100


def load(model, layers, words):
    tensors = {}
    for name, tensor in tql.connect("no-store")[hf_hub_download(model, "model.safetensors")].items():
        if not (found := LAYER.search(name)) or int(found[2]) < layers:
            array = np.asarray(tensor[:words] if "embed" in name and len(tensor.shape) == 2 else tensor)
            tensors[name] = array if array.dtype.kind == "i" else array.astype(np.float32)
    return tensors


def failed_fixes(case, result):
    offered = [row for row in result.rows if row["fix"] and row["status"] != "extra"]
    if not offered:
        return []
    after = tql.connect("no-store").query(
        f"diff $ref ($act | {result.summary['fix']})", ref=case.ref, act=case.act
    )
    errors = {row["name"]: row["rel_l2"] for row in after.rows}

    def works(row):
        error = errors[row["name"]]
        return error is not None and error < 0.5 and abs(error - row["residual"]) <= 1e-6 * error

    return [row["name"] for row in offered if not works(row)]


def most_steps(view):
    """The most steps that name one pattern, whatever numbers they fill in."""
    counts = Counter()
    for step in view.split(" | ") if view else ():
        names = re.findall(r"'([^']*)'", re.sub(r"tensor\([^)]*\)", "", step))
        counts.update({re.sub(r"\{\w\}|(?<=[./])\d+(?=[./])|(?<=blk)\d+", "#", name) for name in names})
    return max(counts.values(), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"conversions": 102, "seed": 7000, "layers": 4, "words": 512}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    arguments = parser.parse_args()
    models = [(load(name, arguments.layers, arguments.words), heads) for name, heads in MODELS.items()]
    totals, longest, steps = Counter(), 0, 0
    for seed in range(arguments.seed, arguments.seed + arguments.conversions):
        rng, (ref, heads) = np.random.default_rng(seed), models[seed % 3]
        case = convert(ref, rng, int(rng.integers(1, 4)) * (seed % 2), **heads)
        result = tql.why(case.ref, case.act)
        named, failed = set(result.summary["exceptions"]), failed_fixes(case, result)
        lines = max(render(result._answer, "table", width).count("\n") + 1 for width in (None, WIDTH))
        unknown = [row for row in result.rows if row["cause"] == "unknown" and not row["exception"]]
        unexplained = [row["name"] for row in unknown if row["status"] in ("missing", "shape")]
        longest, steps = max(longest, lines), max(steps, n_steps := most_steps(result.summary["view"]))
        kind = "faulty" if case.faults else "correct"
        totals.update([kind, *[f"{kind} exact"] * (named == set(case.faults))])
        totals.update({"failed": len(failed), "unpaired": bool(unexplained)})
        problems = {
            "missed": {name: kind for name, kind in case.faults.items() if name not in named},
            "innocent": sorted(named - set(case.faults))[:4],
            "failed fixes": failed[:4],
            "unpaired": unexplained[:4],
            "lines": lines * (lines > MAX_LINES),
            "steps": n_steps * (n_steps > MAX_STEPS),
        }
        problems = {key: value for key, value in problems.items() if value}
        about = f"seed {seed}, {case.changes}, {list(case.faults.values())}, {lines} lines, {n_steps} steps"
        print(f"{about}: {problems or 'right'}", flush=True)
    n_exact, n_alarms = (
        totals["faulty exact"] + totals["correct exact"],
        totals["correct"] - totals["correct exact"],
    )
    print(f"exceptions are the planted tensors: {n_exact} of {arguments.conversions} (target {TARGET:.0%})")
    print(f"of the faulty conversions: {totals['faulty exact']} of {totals['faulty']}")
    print(f"correct conversions with an exception: {n_alarms} of {totals['correct']} (target 0)")
    print(f"conversions with a pattern left unpaired: {totals['unpaired']}")
    print(f"fixes that do not work: {totals['failed']} (target 0)")
    print(f"longest output, piped or {WIDTH} wide: {longest} lines (target {MAX_LINES})")
    print(f"most steps for one pattern: {steps} (target {MAX_STEPS})")
    too_long = longest > MAX_LINES or steps > MAX_STEPS
    return int(n_exact < TARGET * arguments.conversions or bool(n_alarms or totals["failed"] or too_long))


if __name__ == "__main__":
    sys.exit(main())
