"""`locate` on seeded faults in real models, and on correct ports: python tests/benchmarks/locate_accuracy.py

A fault is named if a row blames the very module that it was planted in. Its own error and the floor are
measured apart from `locate`: that module alone is run on the reference's inputs, with and without the fault.
The rule was tuned on SmolLM2, MiniLM, dinov2 and resnet-50; the others are held out.
Name some models to run only those.

Targets: 98% of the faults of at least 4 times the floor are named, at most 1% of the rows are innocent, and
every correct port passes.
"""

import copy
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, WhisperForConditionalGeneration

import tensorql as tql

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.onnx_exports import export
from support.port_faults import blamed_module, draw_faults, port_of

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FAULTS_AT_A_TIME = (1, 2, 3, 4, 5)
TEXTS = ["The port runs and gives fluent text, yet its logits are off by a few percent.", "Nobody knows why."]


def decoder(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, {"input_ids": AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt").input_ids}


def encoder(name):
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(name), dict(batch)


def vision(name):
    coarse = torch.randn(1, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    return AutoModel.from_pretrained(name), {"pixel_values": torch.nn.Upsample(70, mode="bicubic")(coarse)}


def speech(name):
    """The encoder is cut to one second of sound."""
    from transformers import WhisperFeatureExtractor

    model = WhisperForConditionalGeneration.from_pretrained(name)
    positions = model.model.encoder.embed_positions.weight.data[:50].clone()
    model.model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions)
    model.config.max_source_positions = 50
    chirp = np.sin(np.linspace(20, 120, 16000) ** 2) + np.random.default_rng(0).normal(0, 0.05, 16000)
    features = WhisperFeatureExtractor()(chirp, sampling_rate=16000, return_tensors="pt").input_features
    ids = torch.tensor([[50258, 50259, 50359, 50363, 440, 2436, 6676, 13]])
    return model, {"input_features": features[..., :100], "decoder_input_ids": ids}


MODELS = {
    "HuggingFaceTB/SmolLM2-135M": decoder,
    "distilbert/distilgpt2": decoder,
    "sentence-transformers/all-MiniLM-L6-v2": encoder,
    "facebook/dinov2-small": vision,
    "microsoft/resnet-50": vision,
    "openai/whisper-tiny": speech,
}


def calls_of(model, inputs):
    """Each module's arguments in its first call."""
    calls, handles = {}, []
    for path, module in model.named_modules():

        def keep(module, args, kwargs, path=path):
            calls.setdefault(path, tree_map_only(torch.Tensor, torch.clone, (args, kwargs)))

        handles.append(module.register_forward_pre_hook(keep, with_kwargs=True))
    model(**inputs, **({"use_cache": False} if model.can_generate() else {}))
    for handle in handles:
        handle.remove()
    return calls


def output_of(module, call, dtype):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.to(dtype if t.is_floating_point() else t.dtype, copy=True), call
    )
    return tree_leaves(module(*args, **kwargs))[0].double()


def times_the_floor(reference, call, fault, dtype):
    """The floor of float32 is its distance from float64, and at least one epsilon."""
    module = reference.get_submodule(fault.path)
    exact, wide = output_of(module, call, torch.float32), torch.float64 if dtype is torch.float32 else dtype
    sound = output_of(copy.deepcopy(module).to(wide), call, wide)
    faulty = output_of(fault.plant(copy.deepcopy(module).to(dtype)), call, dtype)
    floor = max((sound - exact).norm(), torch.finfo(torch.float32).eps * exact.norm())
    return float((faulty - exact).norm() / floor)


def faulty_ports(reference, inputs, rng):
    counts, calls = Counter(), calls_of(reference, inputs)
    for dtype in DTYPES:
        for count in FAULTS_AT_A_TIME:
            faults = draw_faults(reference, count, rng)
            rows = tql.locate(reference, port_of(reference, dtype, faults), kwargs=inputs).rows
            blamed = {row["name"]: blamed_module(reference, row["name"]) for row in rows}
            for fault in faults:
                size, named = (
                    times_the_floor(reference, calls[fault.path], fault, dtype),
                    fault.path in blamed.values(),
                )
                counts.update(faults=1, named=named, visible=size >= 4, visible_named=named and size >= 4)
                if size >= 4 and not named:
                    print(f"  missed in {dtype}: {fault.kind} at {fault.path}, {size:.1f} times the floor")
            innocent = [name for name, path in blamed.items() if path not in {fault.path for fault in faults}]
            counts.update(rows=len(rows), innocent=len(innocent))
            if innocent:
                print(f"  innocent in {dtype}: {innocent}, beside {faults}")
    return counts


def rewritten(reference, dtype):
    """The same model through other kernels."""
    port = port_of(reference, dtype)
    if port.config.model_type == "resnet":
        return port.to(memory_format=torch.channels_last)
    port.set_attn_implementation("eager")
    return port


def pairs_without_faults(reference):
    for dtype in DTYPES:
        yield f"other kernels in {dtype}", reference, rewritten(reference, dtype)
    for dtype in (torch.bfloat16, torch.float16):
        yield str(dtype), reference, port_of(reference, dtype)
    narrow = port_of(reference, torch.bfloat16)
    yield "other kernels, both in bfloat16", narrow, rewritten(reference, torch.bfloat16)
    yield "float32 against a bfloat16 reference", narrow, rewritten(reference, torch.float32)


def results_without_faults(reference, inputs):
    for label, first, second in pairs_without_faults(reference):
        yield label, tql.locate(first, second, kwargs=inputs)
    with TemporaryDirectory() as folder:
        inputs = export(reference, inputs, f"{folder}/model.onnx")
        yield "its ONNX export", tql.locate(reference, f"{folder}/model.onnx", kwargs=inputs)


def correct_ports(reference, inputs):
    counts = Counter()
    for label, result in results_without_faults(reference, inputs):
        counts.update(correct=1, passed=result.passed)
        if not result.passed:
            print(f"  a correct port fails, {label}:\n{result}")
    return counts


def report(label, c):
    print(
        f"{label}: named {c['visible_named']} of {c['visible']} faults of 4 floors or more, and "
        f"{c['named']} of all {c['faults']}; {c['innocent']} of {c['rows']} rows innocent; "
        f"{c['passed']} of {c['correct']} correct ports pass",
        flush=True,
    )


@torch.no_grad()
def main(chosen):
    total = Counter()
    for seed, (name, load) in enumerate(MODELS.items()):
        if not chosen or any(word in name for word in chosen):
            reference, inputs = load(name)
            counts = faulty_ports(reference.eval(), inputs, np.random.default_rng(seed))
            counts.update(correct_ports(reference, inputs))
            report(name, counts)
            total.update(counts)
    report("in all", total)
    sensitive = total["visible_named"] >= 0.98 * total["visible"]
    return int(
        not (sensitive and total["innocent"] <= 0.01 * total["rows"] and total["passed"] == total["correct"])
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
