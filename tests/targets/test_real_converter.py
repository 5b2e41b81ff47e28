"""Every architecture of the table, through llama.cpp's own converter and `llama-quantize`."""

import pytest
from support import llama_cpp
from support.commands import tensorql

import tensorql as tql
from tensorql.targets.architectures import ARCHITECTURES

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not llama_cpp.IS_INSTALLED, reason="needs llama.cpp")]

FAULTS = [
    ("llama", "q and k in halves", None, "model.layers.0.self_attn.k_proj.weight"),
    ("gemma3", "norms minus one", None, "model.layers.0.pre_feedforward_layernorm.weight"),
    ("gemma3", "window", None, "metadata.gemma3.attention.sliding_window"),
    ("gpt2", "output transposed", 1, "transformer.h.1.attn.c_proj.weight"),
    ("qwen3 moe", "experts reversed", 2, "model.layers.2.mlp.experts.0.down_proj.weight"),
    ("qwen2 yarn", "rotary scaling dropped", None, "metadata.qwen2.rope.scaling.factor"),
    ("phi3", "end of text", None, "metadata.tokenizer.ggml.eos_token_id"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversions")
    jobs = []
    for at, name in enumerate(llama_cpp.MODELS):
        model = llama_cpp.save_tiny_model(name, folder / name, ("bfloat16", "float16", "float32")[at % 3])
        jobs.append({"model": model, "out": f"{model}.gguf"})
    for name, fault, layer, _ in FAULTS:
        jobs.append(
            {"model": f"{folder}/{name}", "out": f"{folder}/{fault}.gguf", "fault": fault, "layer": layer}
        )
    llama_cpp.convert(jobs)
    return folder


def test_the_models_cover_the_table():
    tested = {model_type for model_type, _ in llama_cpp.MODELS.values()}
    assert [name for name, rules in ARCHITECTURES.items() if tested.isdisjoint(rules.model_types)] == []


@pytest.mark.parametrize("name", llama_cpp.MODELS)
def test_a_correct_file_passes_and_has_no_exception(folder, name):
    model, file = f"{folder}/{name}", f"{folder}/{name}.gguf"
    assert tensorql("diff", model, file, "--align")[0] == 0
    assert tensorql("diff", file, model, "--align")[0] == 0
    for each in (file, llama_cpp.quantize(file, "Q4_K_M")):
        assert str(tql.why(model, each)).startswith("No exceptions.")


@pytest.mark.parametrize(("name", "fault", "layer", "culprit"), FAULTS)
def test_a_fault_in_the_converter_fails_and_is_named(folder, name, fault, layer, culprit):
    model, file = f"{folder}/{name}", f"{folder}/{fault}.gguf"
    assert tensorql("diff", model, file, "--align")[0] == 1
    assert culprit in tql.why(model, file).summary["exceptions"]
