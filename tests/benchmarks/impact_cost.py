"""What a batch of `impact` costs on SmolLM2-135M at 512 tokens: python tests/benchmarks/impact_cost.py

Its time is in forward passes. Its memory is what it takes beyond a forward and a backward pass, in copies of
the weights. Exits 1 if a target is missed.
"""

import ctypes
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
from benchmarks.locate_cost import MIB, MODEL, resident_mib, seconds
from support.impacts import rounded

import tensorql as tql

N_BATCHES = 6
MOST_FORWARDS = 12
MOST_COPIES = 1


def reset_peak():
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def main():
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    model.config.use_cache = False
    weights = {
        name: rounded(each.data.view(-1, 32), 5).view(each.shape) if each.ndim > 1 else each.data
        for name, each in model.named_parameters()
    }
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["types"], verbose=False)["input_ids"]
    batches = torch.tensor(ids[: N_BATCHES * 512]).view(N_BATCHES, 1, 512)
    forward = statistics.median(seconds(lambda: model(batches[0]))[0] for _ in range(3))
    reset_peak()
    model(batches[0], labels=batches[0]).loss.backward()
    of_backward = resident_mib("VmHWM")
    model.zero_grad()
    reset_peak()
    marks = []

    def timed():
        for batch in batches:
            marks.append((time.perf_counter(), resident_mib("VmHWM")))
            yield batch
        marks.append((time.perf_counter(), resident_mib("VmHWM")))

    summary = tql.impact(model, weights, batches=timed()).summary
    costs = [(after[0] - before[0]) / forward for before, after in pairwise(marks)]
    size = sum(parameter.nbytes for parameter in model.parameters()) / MIB
    copies = [(peak - of_backward) / size for _, peak in marks[1:]]
    print(
        f"forward passes for each batch: {' '.join(f'{each:.1f}' for each in costs)}; target {MOST_FORWARDS}"
    )
    print(f"copies after each: {' '.join(f'{each:.2f}' for each in copies)}; target {MOST_COPIES}")
    print(f"a forward pass takes {forward:.2f} s, and a batch up to {summary['points']} points")
    return int(statistics.mean(costs) > MOST_FORWARDS or max(copies) > MOST_COPIES)


if __name__ == "__main__":
    sys.exit(main())
