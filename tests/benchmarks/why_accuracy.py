"""Plants faults in real weights and scores what `why` says. Exits 1 if a target is missed.

    python tests/benchmarks/why_accuracy.py [--faults 260] [--noisy 120] [--seed 3]

Half the faults lie under bfloat16 rounding, stored as bfloat16 or as float32. A fix works if, pasted into
`diff`, it gives `equal` or `close`, or leaves no more error than the planted fault's true inverse does.
Further faults lie in tensors of 65,536 elements to which noise was added first, as a share of their spread.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from huggingface_hub import hf_hub_download
from support.faults import FAULTS, ROUNDINGS, decoys, plant, score

import tensorql as tql

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
TUNED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.95
NOISES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5)
NOISE_OF_TARGET = 0.2


def weights_of(db, model):
    db.execute("let model = $path", path=hf_hub_download(model, "model.safetensors"))
    return [
        tensor
        for tensor in db["model"].values()
        if tensor.dtype.kind in "fV" and "attn.bias" not in tensor.name
    ]


def recall_under_noise(matrices, noise, count, rng):
    """Return the kinds of the faults that did not get their cause."""
    kinds = [kind for kind in FAULTS if kind not in ("rounded", "tied")]

    def draw():
        matrix = matrices[rng.integers(len(matrices))]
        rows, columns = [(256, 256), (128, 512), (512, 128)][rng.integers(3)]
        if matrix.shape[0] < rows or matrix.shape[1] < columns:
            return draw()
        return np.asarray(matrix[:rows, :columns], np.float32)

    missed = Counter()
    for number in range(count):
        case = plant(kind := kinds[number % len(kinds)], None, draw, rng, noise)
        row = next(row for row in tql.why(case.ref, case.act).rows if row["name"] == case.name)
        missed[kind] += row["cause"] != case.cause
    return +missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=260)
    parser.add_argument("--noisy", type=int, default=120)
    parser.add_argument("--seed", type=int, default=3)
    arguments = parser.parse_args()
    rng, db = np.random.default_rng(arguments.seed), tql.connect("no-store")
    models = [weights_of(db, model) for model in MODELS]

    def draw():
        model = models[rng.integers(len(models))]
        weights = np.asarray(model[rng.integers(len(model))][:3072], np.float32)
        return weights if weights.std() else draw()  # Noise in proportion to no spread would be none.

    planted, right, bad_fixes, at_floor = Counter(), Counter(), 0, Counter()
    for number in range(arguments.faults):
        kind = list(FAULTS)[number // 2 % len(FAULTS)]
        rounding = rng.choice(ROUNDINGS[1:]) if number % 2 else None
        case = plant(kind, rounding, draw, rng)
        cause, fix_works, row = score(case)
        planted[kind] += 1
        right[kind] += cause == case.cause and fix_works is True
        bad_fixes += fix_works is False
        at_floor.update([kind] if fix_works and row["after"] == "differs" else [])
        if cause != case.cause or not fix_works:
            print(
                f"missed: {kind} in {list(case.ref[case.name].shape)}, rounding {rounding}: {str(row)[:400]}"
            )

    invented, n_decoys = Counter(), 0
    for ref, act in (pair for _ in range(20) for pair in decoys(draw(), rng)):
        rows = db.query("why $ref $act", ref=ref, act=act).rows
        for row in (row for row in rows if row["cause"] != "unknown"):
            invented[row["cause"]] += 1
            print(f"invented: in {list(ref['w'].shape)}, std {ref['w'].std():.3g}: {str(row)[:400]}")
        n_decoys += len(rows)
    paths = [hf_hub_download(model, "model.safetensors") for model in (MODELS[-1], TUNED)]
    tuned = db.query("why $ref $act", ref=paths[0], act=paths[1]).rows
    invented.update(row["cause"] for row in tuned if row["cause"] != "unknown")

    for kind, count in planted.items():
        print(f"{kind:24} {right[kind]:3} of {count}")
    print(f"right cause and a working fix: {right.total()} of {planted.total()} (target {TARGET:.0%})")
    print(f"of those, still 'differs', as after the true inverse: {dict(at_floor) or 0}")
    print(f"fixes that do not work: {bad_fixes} (target 0)")
    print(f"causes for {n_decoys} noisy and {len(tuned)} tuned tensors: {dict(invented) or 0} (target 0)")
    matrices = [tensor for model in models for tensor in model if tensor.ndim == 2]
    recalls = {}
    for noise in NOISES:
        missed = recall_under_noise(matrices, noise, arguments.noisy, rng)
        recalls[noise] = 1 - missed.total() / arguments.noisy
        target = f" (target {TARGET:.0%})" if noise == NOISE_OF_TARGET else ""
        print(f"recall under {noise:.0%} noise: {recalls[noise]:.1%}{target}; missed {dict(missed) or 0}")
    least = min(right.total() / planted.total(), recalls[NOISE_OF_TARGET])
    return int(least < TARGET or bool(bad_fixes or invented))


if __name__ == "__main__":
    sys.exit(main())
