"""How often `why` finds a temperature on one side, whether its range holds it, and how often it is wrong.

Run it with no arguments. It needs the two models below, and takes a few minutes.
"""

import copy
import sys
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.sampling import log_softmax, made_up_logits, noisy, sampled, stated_temperatures, truncated

import tensorql as tql

MODELS = ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2")
TOPICS = ("assignment", "exceptions", "naming", "objects")
TEMPERATURES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.25, 1.5)
SIZES = (256, 1024)
N_DRAWS = 3


def simulated(random):
    """Return logits, the same from another engine, and those of weights that have moved."""
    logits = made_up_logits(random, n_words=2000)
    return noisy(random, logits), noisy(random, logits), noisy(random, logits, 0.3)


@torch.no_grad()
def of_model(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([tokenizer(topics[topic][:3000])["input_ids"][:256] for topic in TOPICS])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    stale = copy.deepcopy(model)
    torch.manual_seed(0)
    for weight in stale.parameters():
        weight += 0.02 * weight.std() * torch.randn_like(weight)
    models = model, copy.deepcopy(model).bfloat16(), stale
    return [each(ids).logits.float().flatten(0, 1).numpy() for each in models]


def found(ref, act):
    [row] = tql.why(ref, act).rows
    return stated_temperatures(row, "actual")


def draws(random, ref, act, sources):
    for source in sources * N_DRAWS:
        ours, theirs = sampled(random, source, ref, act)
        for size in SIZES:
            yield size, ours[:: len(ours) // size], theirs[:: len(ours) // size]


def measure(random, logits, engine, stale):
    ref = log_softmax(logits)
    ranges = defaultdict(list)
    for label, theirs in (("engines", engine), ("stale", stale)):
        for temperature in TEMPERATURES:
            act = log_softmax(theirs / temperature)
            for size, *pair in draws(random, ref, act, [ref, act]):
                ranges[f"{label}, {size} tokens"].append((temperature, found(*pair)))
            ranges[f"{label}, whole rows"].append((temperature, found(ref[:64], act[:64])))
    for label, results in ranges.items():
        named = [(temperature, *span) for temperature, span in results if span]
        n_held = sum(low <= temperature <= high for temperature, low, high in named)
        miss = max(max(low - temperature, temperature - high, 0) for temperature, low, high in named)
        usual = np.median([span for temperature, *span in named if temperature == 0.6], axis=0)
        counts = f"named {len(named)} of {len(results)}, held {n_held}"
        print(f"  {label}: {counts}, missed by {miss:.2f}; 0.6 is {usual}")
    false = [
        found(*pair) for pair in without_temperature(random, ref, log_softmax(engine), log_softmax(stale))
    ]
    print(f"  no temperature: named {sum(map(bool, false))} of {len(false)}")


def without_temperature(random, ref, engine, stale):
    for act in (engine, stale):
        yield ref[:64], act[:64]
        for _, ours, theirs in draws(random, ref, act, [ref, act]):
            yield ours, theirs
            yield ours, np.roll(theirs, 1)
    for act in (truncated(engine, top_k=20), truncated(engine, top_p=0.9)):
        yield from (pair for _, *pair in draws(random, ref, act, [act]))


def main():
    random = np.random.default_rng(0)
    for name in ("simulated", *MODELS):
        print(name, flush=True)
        measure(random, *(of_model(name) if name in MODELS else simulated(random)))


if __name__ == "__main__":
    main()
