"""Scores `why` and `diff --align` on files from llama.cpp's own converter and `llama-quantize`.

    python tests/benchmarks/why_gguf.py [--faults 120] [--seed 2] [--only NAME]

It needs llama.cpp (see `support/llama_cpp.py`). A fault is named if the first screen's exceptions hold a
tensor or a key that it changed, and no tensor that it left alone. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from support.gguf_faults import SETTING_FAULTS, TENSOR_FAULTS
from support.llama_cpp import MODEL_FILES, MODELS, convert, quantize, save_tiny_model

import tensorql as tql
from tensorql.output.formats import render
from tensorql.shell.cli import exit_code

TYPES = ("Q8_0", "Q4_K_M", "IQ4_XS", "IQ4_NL")
TARGET = 0.95
SCREEN = 100, 40
"""These are the columns and lines of the first screen."""


def passes_aligned(model, file):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        code = exit_code(["diff", model, file, "--align"])
    assert code in (0, 1), (model, file, code)
    return code == 0


def correct_files(models, folder):
    """Return the numbers of files, of those with an exception, and of F16 files that fail the command."""
    jobs = [{"model": model, "out": f"{folder}/{name}.gguf"} for name, model in models.items()]
    convert(jobs)
    n_files = n_alarms = n_failed = 0
    for name, job in zip(models, jobs):
        files = {"F16": job["out"]} | {kind: quantize(job["out"], kind) for kind in TYPES}
        alarms = {kind: tql.why(job["model"], file).summary["exceptions"] for kind, file in files.items()}
        alarms = {kind: names[:3] for kind, names in alarms.items() if names}
        passes = passes_aligned(job["model"], job["out"])
        print(f"{name}: exceptions {alarms or 'none'}; F16 {'passes' if passes else 'FAILS'}", flush=True)
        n_files += len(files)
        n_alarms += len(alarms)
        n_failed += not passes
    return n_files, n_alarms, n_failed


def planted_jobs(models, folder, count, rng):
    """Draw until there are enough, since many a fault does not apply to a given architecture."""
    faults = [*TENSOR_FAULTS, *TENSOR_FAULTS, *SETTING_FAULTS]
    planted = {}
    while len(planted) < count:
        jobs = []
        for _ in range(count - len(planted) + 8):
            name = str(rng.choice(list(models)))
            fault = str(rng.choice(faults))
            layer = int(rng.integers(3)) if fault in TENSOR_FAULTS and rng.random() < 0.5 else None
            out = f"{folder}/{name}, {fault}, {'everywhere' if layer is None else f'layer {layer}'}.gguf"
            jobs.append({"model": models[name], "out": out, "fault": fault, "layer": layer})
        planted |= {job["out"]: (job, changed) for job, changed in zip(jobs, convert(jobs)) if changed}
    return list(planted.values())[:count]


def roles_of(names, file):
    """Give each Hugging Face name its layer and its role in the file, by llama.cpp's own map."""
    architecture = gguf.GGUFReader(file).fields["general.architecture"].contents()
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(code, 64)
    for name in names:
        stacked = re.sub(r"(?<=experts)\.\d+", "", name)
        yield name_map.get_name(stacked, (".weight", ".bias")) or name.removeprefix("metadata.")


def is_named(job, changed):
    result = tql.why(job["model"], job["out"])
    named = set(roles_of(result.summary["exceptions"], job["out"]))
    columns, lines = SCREEN
    screen = "\n".join(render(result._answer, "table", columns).split("\n")[:lines])
    first = [pattern["pattern"] for pattern in result.summary["exception_patterns"][:1]]
    first += result.summary["exceptions"][:1]
    return bool(named) and named <= set(changed) and any(name in screen for name in first)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[*MODELS, "SmolLM2"])
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        models = {}
        for name in (name for name in arguments.only if name in MODELS):
            dtype = str(rng.choice(["bfloat16", "float16", "float32"]))
            models[name] = save_tiny_model(name, f"{folder}/{name}", dtype, arguments.seed)
        if "SmolLM2" in arguments.only:
            models["SmolLM2"] = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=MODEL_FILES)
        n_files, n_alarms, n_failed = correct_files(models, folder)
        n_caught = n_named = 0
        for job, changed in planted_jobs(models, folder, arguments.faults, rng):
            is_caught = not passes_aligned(job["model"], job["out"])
            n_caught += is_caught
            n_named += (named := is_named(job, changed))
            if not (is_caught and named):
                print(f"{Path(job['out']).stem}: caught {is_caught}, named {named}", flush=True)
    print(f"correct files with an exception: {n_alarms} of {n_files} (target 0)")
    print(f"correct F16 files that fail diff --align: {n_failed} of {len(models)} (target 0)")
    print(f"faults that fail diff --align: {n_caught} of {arguments.faults} (target all)")
    print(f"faults named on the first screen: {n_named} of {arguments.faults} (target {TARGET:.0%})")
    return int(
        bool(n_alarms or n_failed) or n_caught < arguments.faults or n_named < TARGET * arguments.faults
    )


if __name__ == "__main__":
    sys.exit(main())
