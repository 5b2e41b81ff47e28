"""`invariance` on tiny random decoders, as they are and with a fault planted in one module.

    python tests/benchmarks/invariance_accuracy.py [--seed 3] [--faults 7] [--only NAME ...] [--verbose]

A fault's size is how far it moves the worst token's logits from the model's own prefill, in any check, over
what rounding does to that prefill. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from benchmarks.locate_accuracy import Trial, run_trials, widened
from support import serving_faults, zoo

import tensorql as tql
from tensorql.invariance.checks import CHECKS
from tensorql.invariance.language_model import LanguageModel, Unsupported

TYPES = (torch.float32, torch.bfloat16)
SHARES = {"dense": 10, "experts": 5, "state-space": 5}
FAULTS_OF_THE_LIBRARY = {
    "mamba": "chunked",
    "falcon_mamba": "chunked",
    "jamba": "chunked",
    "rwkv": "left_padded",
}
"""`tests/invariance/test_library_faults.py` shows these without TensorQL. They are left out here."""


def decoders(seed):
    rng = random.Random(seed)
    masked = transformers.MODEL_FOR_MASKED_LM_MAPPING
    for family, count in SHARES.items():
        names = [
            name for name in zoo.FAMILIES[family].split() if transformers.CONFIG_MAPPING[name] not in masked
        ]
        yield from rng.sample(names, count)


def worst_token(scores, right):
    right = right[:, : scores.shape[1]].double()
    return float(((scores - right).norm(dim=-1) / right.norm(dim=-1)).nan_to_num(torch.inf).max())


@torch.no_grad()
def errors_of(module, ids, checks):
    model = LanguageModel(module)
    prefill = model.scores(ids)
    errors = {}
    for name in checks:
        try:
            errors[name] = worst_token(CHECKS[name].run(model, ids), prefill)
        except Unsupported:
            continue
    return errors, prefill


def trial_of(name, text, model, ids, checks):
    result = tql.invariance(model, ids, checks=checks)
    return Trial(name, text, result.summary["verdict"], str(result)), result.rows


def trials_of(options, name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    reference, _ = zoo.tiny(name, options.seed)
    ids = torch.randint(3, 128, (1, 24))
    checks = [check for check in CHECKS if check != FAULTS_OF_THE_LIBRARY.get(name)]
    trials = []
    sound = {}
    noise = {}
    for dtype in TYPES:
        model = zoo.in_type(reference, dtype)
        sound[dtype], prefill = errors_of(model, ids, checks)
        _, exact = errors_of(widened(reference) if dtype is torch.float32 else reference, ids, [])
        noise[dtype] = worst_token(prefill, exact)
        for port in () if options.no_sound else (model, zoo.with_eager_attention(reference, dtype)):
            if port is not None:
                trials.append(
                    trial_of(name, f"{dtype}, {port.config._attn_implementation}", port, ids, checks)[0]
                )
    rng = random.Random(f"{options.seed} {name}")
    count = options.faults
    for _ in range(6 * count):
        dtype = rng.choice(TYPES)
        model = zoo.in_type(reference, dtype)
        if (
            not count
            or not serving_faults.mixers(model)
            or not (planted := rng.choice(serving_faults.FAULTS)(model, rng))
        ):
            continue
        errors, _ = errors_of(model, ids, checks)
        # Some faults change nothing, as a shift of all rotary positions does not.
        moved = [error for check, error in errors.items() if error > 1.5 * sound[dtype][check]]
        if moved and (dtype is not torch.float32 or max(moved) > 5 * noise[dtype]):
            trial, rows = trial_of(name, f"{dtype}: {planted[1]}", model, ids, checks)
            trial.size = max(moved) / noise[dtype]
            trial.rows = [row["name"].startswith(planted[0]) for row in rows if row["name"]]
            trials.append(trial)
            count -= 1
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--faults", type=int, default=7, help="for each model")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--no-sound", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print each wrong answer")
    options = parser.parse_args()
    return run_trials(trials_of, options, options.only or list(decoders(options.seed)))


if __name__ == "__main__":
    sys.exit(main())
