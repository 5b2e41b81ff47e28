"""`locate` on sound and on mutated ports of architectures that a seed picks, and of three real models.

    python tests/benchmarks/locate_accuracy.py [--seed 3] [--faults 20] [--only NAME ...] [--verbose]

A fault's size is its effect on the worst row or column of an output, over the noise there. The noise is what
the sound port differs by from the reference, which runs in float64 if the port is float32. It is never taken
to be less than its root mean square over all rows or columns. Exits 1 if a target is missed.
"""

import argparse
import copy
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import onnxruntime
import torch
import transformers
from support import mutations, zoo
from support.onnx_exports import export

import tensorql as tql

REAL = ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2")
TEXTS = [
    "The lighthouse keeper counted the ships each evening, and wrote their names in a book that nobody read.",
    "Add the flour slowly, and stir until the dough no longer sticks.",
]
REAL_PORTS = (
    "bfloat16",
    "float16",
    "eager attention",
    "eager attention in bfloat16",
    "autocast",
    "int8 weights",
)
TYPES = (torch.float32, torch.bfloat16, torch.float16)
VISIBLE = 5
BANDS = (0, 1, 2, 5, 20, 100, float("inf"))


@dataclass
class Trial:
    model: str
    text: str
    verdict: str
    report: str
    size: float | None = None
    """It is None for a sound port."""
    rows: list[bool] = field(default_factory=list)
    """For each row, whether it lies in the mutated module."""

    @property
    def passed(self):
        return self.verdict in ("equal", "rounding")


def real(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind = transformers.AutoModel if "MiniLM" in name else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    return model, dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def outputs_of(model, inputs):
    dtype = getattr(model, "dtype", torch.float32)
    cast = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
    with torch.no_grad():
        returned = model(**cast)
    return [value.double() for value in returned.values() if torch.is_tensor(value)]


def size_of(faulty, sound, exact):
    size = 0.0
    for wrong, right, truth in zip(faulty, sound, exact):
        if wrong.shape != right.shape or not wrong.isfinite().all():
            return float("inf")
        width = next((length for length in reversed(right.shape) if length > 1), 1)
        for axis in (0, 1):
            effect = (wrong - right).reshape(-1, width).norm(dim=axis)
            noise = (right - truth).reshape(-1, width).norm(dim=axis)
            size = max(
                size, float((effect / noise.clamp(min=noise.square().mean().sqrt())).nan_to_num().max())
            )
    return size


def trial_of(name, text, reference, port, inputs, **options):
    try:
        result = tql.locate(reference, port, kwargs=inputs, **options)
    except Exception as error:
        return Trial(name, text, "error", repr(error)), []
    return Trial(name, text, result.summary["verdict"], str(result)), result.rows


def sound_trials(name, reference, inputs, exports):
    for text, make in zoo.SOUND_PORTS.items():
        try:
            port = make(reference) if name not in REAL or text in REAL_PORTS else None
            # A port that does not run, or that overflows, is not sound.
            if port is None or not all(each.isfinite().all() for each in outputs_of(port, inputs)):
                continue
        except (RuntimeError, NotImplementedError, TypeError, AssertionError):
            continue
        yield trial_of(name, text, reference, port, inputs)[0]
    if exports:
        with tempfile.TemporaryDirectory() as folder:
            try:
                given = export(reference, inputs, path := f"{folder}/model.onnx")
                feeds = {key: value.numpy() for key, value in given.items()}
                session = onnxruntime.InferenceSession(path)
                found = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
                for ours, theirs in zip(outputs_of(reference, given), found, strict=True):
                    torch.testing.assert_close(torch.from_numpy(theirs).double(), ours, rtol=1e-3, atol=1e-3)
            except Exception:  # The exporter fails on some architectures, or gives a graph that is not sound.
                return
            yield trial_of(name, "ONNX export", reference, path, given)[0]


def is_in(row, mutation, model):
    """Whether a row names code or a weight of the mutated module."""
    name = row["name"].split(":")[0].split("@")[0]
    if mutation.kind == "weight":
        weight = model.get_parameter(mutation.text.rpartition(" ")[2])
        named = model.named_parameters(remove_duplicate=False)
        # A weight may be tied, and a module may use its child's weight without calling the child.
        owners = {path.rpartition(".")[0] or "output" for path, other in named if other is weight}
        users = {owner.rpartition(".")[0] for owner in owners} if not mutation.is_called else set()
        return name in owners or (row["port_node"] or name) in owners | users
    return (row["port_node"] or name) == (mutation.path or "output")


def faulty_trials(name, reference, inputs, count, rng):
    sides = {}
    for dtype in TYPES:
        try:
            port = zoo.in_type(reference, dtype)
            sound = outputs_of(port, inputs)
            exact = outputs_of(widened(reference) if dtype is torch.float32 else reference, inputs)
        except (RuntimeError, NotImplementedError):
            continue
        if all(each.isfinite().all() for each in sound):
            cast = {
                key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()
            }
            sides[dtype] = sound, exact, mutations.sites_of(port, cast)
    for _ in range(4 * count):
        dtype = rng.choice(list(sides))
        sound, exact, sites = sides[dtype]
        port = zoo.in_type(reference, dtype)
        mutation = mutations.mutate(port, sites, rng)
        try:
            size = size_of(outputs_of(port, inputs), sound, exact)
        except (RuntimeError, TypeError, IndexError, ValueError):
            continue
        if not size:  # The mutation changed nothing.
            continue
        trial, rows = trial_of(name, f"{dtype}: {mutation.text}", reference, port, inputs)
        trial.size = size
        trial.rows = [is_in(row, mutation, port) for row in rows]
        yield trial
        if not (count := count - 1):
            return


def widened(reference):
    model = copy.deepcopy(reference).double()
    # The grouped kernel has no float64.
    return zoo.with_experts(model, "eager", torch.float64) or model


def trials_of(options, name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # An export that fails prints its whole graph.
    reference, inputs = real(name) if name in REAL else zoo.tiny(name, options.seed)
    rng = random.Random(f"{options.seed} {name}")
    exports = rng.random() < options.exports and name != REAL[0]
    trials = [] if options.no_sound else list(sound_trials(name, reference, inputs, exports))
    if count := options.faults // 5 if name in REAL else options.faults:
        trials += faulty_trials(name, reference, inputs, count, rng)
    return trials


def report(trials):
    sound = [trial for trial in trials if trial.size is None]
    faulty = [trial for trial in trials if trial.size is not None]
    visible = [trial for trial in faulty if trial.size > VISIBLE]
    rows = [is_right for trial in faulty for is_right in trial.rows]
    figures = [
        ("sound ports that pass", sum(trial.passed for trial in sound), len(sound), 0.99),
        ("sound ports not called fault", sum(trial.verdict != "fault" for trial in sound), len(sound), 1),
        (
            "faults above 5 times the noise that fail",
            sum(not each.passed for each in visible),
            len(visible),
            1,
        ),
        ("of those, named at the right step", sum(any(trial.rows) for trial in visible), len(visible), 0.95),
        ("named rows that are not innocent", sum(rows), len(rows), 0.99),
    ]
    print(f"{len({trial.model for trial in trials})} models, {len(sound)} sound ports, {len(faulty)} faults")
    for text, count, total, target in figures:
        print(
            f"  {text:44}{count:5} of {total:<5} target {target:.0%}{'  MISSED' * (count < target * total)}"
        )
    print("  size of the fault   faults  failed  named")
    for low, high in pairwise(BANDS):
        band = [trial for trial in faulty if low < trial.size <= high]
        failed = sum(not trial.passed for trial in band)
        print(f"  {low:>6} to {high:<8}{len(band):7}{failed:8}{sum(any(trial.rows) for trial in band):7}")
    return all(count >= target * total for _, count, total, target in figures)


def is_wrong(trial):
    if trial.size is None:
        return not trial.passed
    return not all(trial.rows) or trial.verdict == "error" or (trial.size > VISIBLE and not any(trial.rows))


def run_trials(trials_of, options, names):
    trials = []
    with ProcessPoolExecutor(min(4, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        for found in pool.map(partial(trials_of, options), names):
            trials += found
            for trial in filter(is_wrong, found if options.verbose else ()):
                print(f"== {trial.model}: {trial.text} (size {trial.size})\n{trial.report}", flush=True)
    return int(not report(trials))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--faults", type=int, default=16, help="for each tiny model; a real one gets a fifth")
    parser.add_argument(
        "--exports", type=float, default=0.5, help="the share of the models to export to ONNX"
    )
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--no-real", action="store_true")
    parser.add_argument("--no-sound", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print each wrong answer")
    options = parser.parse_args()
    names = options.only or [*(() if options.no_real else REAL), *zoo.picked(options.seed)]
    return run_trials(trials_of, options, names)


if __name__ == "__main__":
    sys.exit(main())
