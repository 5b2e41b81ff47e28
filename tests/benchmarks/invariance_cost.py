"""The time of `invariance` on SmolLM2-135M, against that of its own runs with nothing recorded.

    python tests/benchmarks/invariance_cost.py

Exits 1 if a target is missed.
"""

import sys
import time

import torch
import transformers

import tensorql as tql
from tensorql.invariance.checks import CHECKS
from tensorql.invariance.language_model import LanguageModel

MODEL = "HuggingFaceTB/SmolLM2-135M"
MOST_RATIO = 5
LENGTHS = (32, 64, 128)
MOST_GROWTH = 1.25
"""A further token may cost this many times as much at the greatest length as at the least."""


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


@torch.no_grad()
def unrecorded(module, ids):
    model = LanguageModel(module)
    model.scores(ids)
    for check in CHECKS.values():
        check.run(model, ids)


def checked(model, ids, checks=None):
    result = tql.invariance(model, ids, checks=checks)
    assert result.passed, result


def holds_for(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()
    ids = torch.randint(40_000, (1, max(LENGTHS)), generator=torch.Generator().manual_seed(0))
    checked(model, ids[:, :4], "decode")
    own = min(seconds(lambda: unrecorded(model, ids[:, :64])) for _ in range(2))
    ratio = seconds(lambda: checked(model, ids[:, :64])) / own
    print(f"{dtype}: {ratio:.1f} times its runs, which take {own:.1f} s; target {MOST_RATIO}", flush=True)
    short, middle, long = (seconds(lambda n=n: checked(model, ids[:, :n], "decode")) for n in LENGTHS)
    growth = (long - middle) / (middle - short) * (LENGTHS[1] - LENGTHS[0]) / (LENGTHS[2] - LENGTHS[1])
    print(f"  decode of {LENGTHS} tokens: {short:.1f}, {middle:.1f} and {long:.1f} s", end="; ")
    print(f"a token costs {growth:.2f} times as much at the end; target {MOST_GROWTH}", flush=True)
    return ratio <= MOST_RATIO and growth <= MOST_GROWTH


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    outcomes = [holds_for(dtype) for dtype in (torch.float32, torch.bfloat16)]
    sys.exit(int(not all(outcomes)))
