"""The real llama.cpp: its programs, its converter, and tiny random models for them to work on.

`bash tests/support/get_llama_cpp.sh` installs them.
"""

import atexit
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".venv-llama"
IS_INSTALLED = (FOLDER / "bin/llama-quantize").exists() and (FOLDER / "source/conversion").exists()

MODEL_FILES = ["*.json", "*.safetensors", "*.txt"]

N_TOKENS = 320
_SIZES = {
    "vocab_size": N_TOKENS + 32,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2}
_BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}}
_DECODER = _GROUPED | _BASE
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_GEMMA = _GROUPED | {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 32}
_TRAINED = {"original_max_position_embeddings": 128}
_STRETCHED = _TRAINED | {"rope_theta": 5e4, "factor": 4.0}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 32, "long_factor": [*range(1, 33)]}

MODELS = {
    "llama": ("llama", _DECODER),
    "llama 3.1": ("llama", _GROUPED | {"rope_parameters": _STRETCHED | _LLAMA3, "attention_bias": True}),
    "mistral": ("mistral", _DECODER | {"sliding_window": None}),
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4}),
    "smollm3": ("smollm3", _DECODER),
    "granite": ("granite", _DECODER | {"attention_multiplier": 0.1, "logits_scaling": 8.0}),
    "olmo": ("olmo", _DECODER | {"clip_qkv": 8.0}),
    "olmo2": ("olmo2", _DECODER),
    "olmo3": ("olmo3", _GROUPED | {"sliding_window": 32}),
    "olmoe": ("olmoe", _BASE | {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", _DECODER),
    "qwen2 yarn": ("qwen2", _GROUPED | {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "qwen2 moe": ("qwen2_moe", _DECODER | _EXPERTS | {"shared_expert_intermediate_size": 256}),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3 moe": ("qwen3_moe", _DECODER | _EXPERTS),
    "gemma": ("gemma", _GROUPED | {"head_dim": 64}),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi2": ("phi", {"intermediate_size": 1024}),
    "phi3": ("phi3", _DECODER | {"sliding_window": 32, "original_max_position_embeddings": 512}),
    "phi3 long": ("phi3", _TRAINED | {"rope_parameters": _STRETCHED | _LONGROPE}),
    "starcoder2": ("starcoder2", _DECODER),
    "command-r": ("cohere", _DECODER),
    "gpt2": ("gpt2", {"n_inner": 1024, "n_ctx": 512, "intermediate_size": None}),
    "bert": ("bert", {"bos_token_id": None, "eos_token_id": None}),
}  # fmt: skip
"""Each has its `model_type`, and what its config has beside the sizes."""


def save_tiny_model(name, folder, dtype="bfloat16", seed=0, models=MODELS):
    """No tensor is left constant, and each has its own size, as after training."""
    import torch
    import transformers

    model_type, own = models[name]
    settings = {key: value for key, value in (_SIZES | own).items() if value or key != "intermediate_size"}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    kind = transformers.AutoModel if model_type == "bert" else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            size = (0.1 if weight.ndim == 1 else 0.02) * (0.5 + torch.rand(()))
            weight.copy_(weight.mean().round() + size * torch.randn_like(weight))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    _save_tokenizer(Path(folder))
    return str(folder)


def _save_tokenizer(folder):
    import tokenizers

    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = Path(__file__).read_text()
    added = [*special.values(), "<unk>", "<|endoftext|>"]  # llama.cpp looks these up for Phi-3.
    tokenizer.train_from_iterator([text], N_TOKENS, show_progress=False, special_tokens=added)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = special | {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@cache
def _converter():
    """It brings its own copy of the gguf package, so it needs its own process. That ends with this one."""
    script = Path(__file__).with_name("gguf_faults.py")
    command = [sys.executable, "-P", str(script), str(FOLDER / "source")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    converter = subprocess.Popen(command, text=True, **pipes)
    atexit.register(converter.communicate)
    return converter


def convert(jobs):
    """Run the converter. Return what each job's fault changed.

    A job has the `model` folder, the `out` file, and perhaps a `type`, a `fault`, its `layer`, and `options`.
    """
    converter = _converter()
    print(json.dumps([os.getcwd(), jobs]), file=converter.stdin, flush=True)
    changed, error = json.loads(converter.stdout.readline())
    assert not error, error
    return changed


def quantize(source, kind, *flags, out=None):
    out = out or str(Path(source).with_suffix(f".{kind}.gguf"))
    done = subprocess.run([FOLDER / "bin/llama-quantize", *flags, source, out, kind], capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:].decode(errors="replace")
    return out
