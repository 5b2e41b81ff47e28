"""`locate` on real llama.cpp and mlx-lm: sound ports, and faults in weights, settings and the graph.

    python tests/benchmarks/locate_engines.py [llama.cpp] [mlx] [--held-out] [--faults N] [--seed N]

A model counts only if the engine's float32 logits are the reference's, and a fault only if it moves the
reference's by more than that engine's rounding in float16. A fault is named if the first row is at the right
step. Exits 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from support import engines, llama_cpp

import tensorql as tql
from tensorql.runtimes.arrays import as_numpy
from tensorql.runtimes.registry import runtime_of
from tensorql.runtimes.runtime import Arguments, Request

REAL = "SmolLM2"
N_TOKENS = 160
SAME = 3e-3
"""llama.cpp keeps its cache in float16, even for a float32 file."""
VISIBLE = 1e-3
TARGET = 0.95


class LlamaCpp:
    exact = "F32"
    forms = ("F32", "F16", "Q8_0", "Q4_K_M")

    @staticmethod
    def port(folder, form, scratch):
        kind = "ALL_F32" if form == "F32" else "MOSTLY_F16"
        out = f"{scratch}/{Path(folder).name}.{kind}.gguf"
        if not os.path.exists(out):
            llama_cpp.convert([{"model": folder, "out": out, "type": kind}])
        return out if form.startswith("F") else llama_cpp.quantize(out, form)


class Mlx:
    exact = "float32"
    forms = ("bfloat16", "4 bits")

    @staticmethod
    def port(folder, form, scratch):
        return engines.mlx_model(folder, bits=4) if form == "4 bits" else engines.mlx_model(folder, form)


ENGINES = {"llama.cpp": LlamaCpp, "mlx": Mlx}


@dataclass
class Trial:
    model: str
    text: str
    kind: str
    passed: bool
    report: str
    rows: list[bool]
    """For each row, whether it is at the right step."""

    @property
    def is_right(self):
        return self.passed if self.kind == "sound" else self.rows[:1] == [True]


def trial_of(name, form, kind, reference, port, ids, planted=None):
    text = f"{form}: {planted.text}" if planted else form
    try:
        result = tql.locate(reference, port, (ids,))
    except Exception as error:
        return Trial(name, text, kind, False, repr(error), [])
    rows = [planted.is_at(row["name"]) for row in result.rows] if planted else []
    return Trial(name, text, kind, result.passed, str(result), rows)


def logits_of(side, ids):
    arguments = Arguments((ids,), {})
    runtime = runtime_of(side, Request(arguments))
    try:
        returned = runtime.call(runtime.own_copy(arguments))
        return as_numpy(next(iter(returned.values())) if hasattr(returned, "values") else returned).copy()
    finally:
        runtime.close()


def runs(port, ids):
    """On a CPU, MLX has no mixture of experts in bfloat16."""
    try:
        return logits_of(port, ids[:, :4]) is not None
    except RuntimeError:
        return False


def distance(actual, reference):
    return np.linalg.norm(actual - reference) / np.linalg.norm(reference)


def faulty_trial(name, engine, folder, ports, ids, sound, out, rng):
    """Return None if the fault does not apply to this model."""
    kind = rng.choice(["weight", "setting", "graph", "graph"])
    form = rng.choice(list(ports))
    try:
        if kind == "graph":
            changed = engines.reference_of(folder)
            planted = rng.choice(engines.GRAPH_FAULTS)(changed, rng)
        else:
            plant = engines.with_wrong_weight if kind == "weight" else engines.with_other_setting
            planted = plant(folder, out, rng)
            changed = engines.reference_of(out)
        if not distance(logits_of(changed, ids), sound) > VISIBLE:
            return None
    except (IndexError, KeyError):
        return None
    if kind != "weight":
        return trial_of(name, form, kind, changed, ports[form], ids, planted)
    port = engine.port(out, form, Path(out).parent)
    return trial_of(name, form, kind, engines.reference_of(folder), port, ids, planted)


def trials_of(options, engine, name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    rng = random.Random(f"{options.seed} {name}")
    with tempfile.TemporaryDirectory() as scratch:
        if name == REAL:
            folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=llama_cpp.MODEL_FILES)
        else:
            folder = engines.save_model(name, f"{scratch}/model", options.seed)
        reference = engines.reference_of(folder)
        n_tokens = N_TOKENS // 4 if name == REAL else N_TOKENS
        ids = torch.randint(5, 300, (1, n_tokens), generator=torch.Generator().manual_seed(options.seed))
        sound = logits_of(reference, ids)
        try:
            if (
                not (error := distance(logits_of(engine.port(folder, engine.exact, scratch), ids), sound))
                < SAME
            ):
                return f"{name} is left out, since the engine's logits are off by {error:.2g}"
            ports = {form: engine.port(folder, form, scratch) for form in engine.forms}
        except (Exception, SystemExit) as error:
            return f"{name} is left out, since the engine does not take it: {str(error)[-150:]!r}"
        ports = {form: port for form, port in ports.items() if runs(port, ids)}
        trials = [trial_of(name, form, "sound", reference, port, ids) for form, port in ports.items()]
        faults = (
            faulty_trial(name, engine, folder, ports, ids, sound, f"{scratch}/{n}", rng) for n in range(99)
        )
        return trials + [trial for _, trial in zip(range(options.faults), filter(None, faults))]


def report(trials):
    sound = [trial for trial in trials if trial.kind == "sound"]
    faulty = [trial for trial in trials if trial.kind != "sound"]
    rows = [is_right for trial in faulty for is_right in trial.rows]
    print(f"{len({trial.model for trial in trials})} models")
    print(f"sound ports that pass: {sum(trial.passed for trial in sound)} of {len(sound)} (target all)")
    print(f"faults that fail: {sum(not trial.passed for trial in faulty)} of {len(faulty)}")
    n_named = sum(trial.is_right for trial in faulty)
    print(f"faults named at the right step: {n_named} of {len(faulty)} (target {TARGET:.0%})")
    for kind in ("weight", "setting", "graph"):
        own = [trial.is_right for trial in faulty if trial.kind == kind]
        print(f"  {kind}: {sum(own)} of {len(own)}")
    print(f"rows at another step: {rows.count(False)} of {len(rows)}")
    return all(trial.passed for trial in sound) and n_named >= TARGET * len(faulty)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", default=list(ENGINES))
    parser.add_argument("--held-out", action="store_true", help="the architectures that were not tuned on")
    parser.add_argument("--faults", type=int, help="for each model: 3, or 12 if held out")
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    options.faults = options.faults or (12 if options.held_out else 3)
    os.environ.setdefault("TENSORQL_LIBLLAMA", str(llama_cpp.FOLDER))
    met = [measure(options, engine) for engine in options.engines]
    return int(not all(met))


def measure(options, engine):
    print(engine, flush=True)
    names = options.only or (list(engines.HELD_OUT) if options.held_out else [REAL, *engines.TUNED])
    trials = []
    with multiprocessing.get_context("spawn").Pool(min(4, os.cpu_count())) as pool:
        for found in pool.imap_unordered(partial(trials_of, options, ENGINES[engine]), names):
            if isinstance(found, str):
                print(found, flush=True)
                continue
            trials += found
            for trial in (trial for trial in found if not (trial.is_right and all(trial.rows))):
                print(f"== {trial.model}, {trial.text}\n{trial.report}", flush=True)
    return report(trials)


if __name__ == "__main__":
    sys.exit(main())
