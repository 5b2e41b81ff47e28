"""`locate` with `grads=True` on sound ports, and on ports that are wrong in their backward pass alone.

    python tests/benchmarks/locate_backward.py [--seed 3] [--faults 5] [--only NAME ...] [--verbose]

A fault's size is its largest effect on the gradient of any parameter, over the noise there. The noise is what
the sound port differs by from the reference, which runs in float64 if the port is float32. A language model
gives its loss in every other trial. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from benchmarks.locate_accuracy import is_in, real, run_trials, trial_of, widened
from support import mutations, zoo

REAL = ("distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2")
TYPES = (torch.float32, torch.bfloat16)
SOUND_PORTS = {
    "bfloat16": lambda model: zoo.in_type(model, torch.bfloat16),
    "eager attention": lambda model: zoo.with_eager_attention(model, torch.float32),
    "eager attention in bfloat16": lambda model: zoo.with_eager_attention(model, torch.bfloat16),
    "eager experts in bfloat16": lambda model: zoo.with_experts(model, "eager", torch.bfloat16),
    "checkpointing": lambda model: zoo.with_checkpointing(model, torch.float32, use_reentrant=False),
    "reentrant checkpointing in bfloat16": lambda model: zoo.with_checkpointing(model, torch.bfloat16, True),
    "autocast": zoo.under_autocast,
}


def results_of(model, inputs):
    dtype = getattr(model, "dtype", torch.float32)
    cast = {key: value.to(dtype) if _is_float(value) else value for key, value in inputs.items()}
    torch.manual_seed(0)
    return [value for value in model(**cast).values() if _is_float(value)], cast


def _is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def gradients_of(model, inputs):
    """Return the results, and the parameters' gradients from the loss or from seeded ones."""
    model.requires_grad_().zero_grad()
    results, _ = results_of(model, inputs)
    rng = torch.Generator().manual_seed(0)
    roots = results[:1] if "labels" in inputs else results
    total = sum(
        (each * torch.randn(each.shape, generator=rng) / each.shape.numel() ** 0.25).sum() for each in roots
    )
    if total.requires_grad:
        total.backward()
    found = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    model.zero_grad()
    return [each.detach() for each in results], [each.double() for each in found]


def size_of(faulty, sound, exact):
    if not all(each.isfinite().all() for each in faulty):
        return float("inf")
    sizes = (
        (wrong - right).norm() / (right - truth).norm() for wrong, right, truth in zip(faulty, sound, exact)
    )
    return max(float(size.nan_to_num()) for size in sizes)


def sound_trials(name, reference, forms):
    for number, (text, make) in enumerate(SOUND_PORTS.items()):
        inputs = forms[number % len(forms)]
        if name == "wavlm" and "reentrant" in text:  # Its own backward pass then never ends.
            continue
        try:
            if (port := make(reference)) is None:
                continue
            results, _ = results_of(port, inputs)
            sum(each.float().sum() for each in results).backward()
            # A layer that drops values by itself in training mode makes another model.
            if "checkpointing" in text:
                plain, _ = results_of(zoo.in_type(reference, port.dtype), inputs)
                torch.testing.assert_close(results, plain, rtol=0, atol=0)
        except (RuntimeError, NotImplementedError, TypeError, AssertionError):
            continue
        yield trial_of(name, text, reference, port, inputs, grads=True)[0]


def faulty_trials(name, reference, forms, count, rng):
    for _ in range(4 * count):
        dtype = rng.choice(TYPES)
        inputs = rng.choice(forms)
        try:
            port = zoo.in_type(reference, dtype)
            results, sound = gradients_of(port, inputs)
            _, exact = gradients_of(widened(reference) if dtype is torch.float32 else reference, inputs)
            sites = mutations.sites_of(port, results_of(port, inputs)[1])
            port = zoo.in_type(reference, dtype)
            mutation = mutations.mutate_backward(port, sites, rng)
            own_results, faulty = gradients_of(port, inputs)
        except (RuntimeError, NotImplementedError, TypeError, IndexError, ValueError):
            continue
        if not all(map(torch.equal, results, own_results)) or not (size := size_of(faulty, sound, exact)):
            continue
        trial, rows = trial_of(name, f"{dtype}: {mutation.text}", reference, port, inputs, grads=True)
        trial.size = size
        trial.rows = [row["phase"] == "backward" and is_in(row, mutation, port) for row in rows]
        yield trial
        if not (count := count - 1):
            return


def trials_of(options, name):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    reference, inputs = real(name) if name in REAL else zoo.tiny(name, options.seed)
    reference.requires_grad_()
    forms = [inputs | ({"use_cache": False} if hasattr(reference.config, "use_cache") else {})]
    if reference.can_generate() and "input_ids" in inputs and not reference.config.is_encoder_decoder:
        forms.append(
            forms[0] | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}
        )
    rng = random.Random(f"{options.seed} {name}")
    trials = [] if options.no_sound else list(sound_trials(name, reference, forms))
    count = options.faults // 4 if name in REAL else options.faults
    return [*trials, *faulty_trials(name, reference, forms, count, rng)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument(
        "--faults", type=int, default=5, help="for each tiny model; a real one gets a quarter"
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
