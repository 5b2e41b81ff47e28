"""Tiny models that llama.cpp and mlx-lm can run, and faults to plant between them and their reference."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from support import llama_cpp

_GROUPED = {"num_key_value_heads": 2}
_HEADS = _GROUPED | {"head_dim": 64}
_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "n_shared_experts": 1,
}
_ROUTED |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
_ROUTED |= {"scoring_func": "sigmoid"}
_LATENT = {"kv_lora_rank": 256, "q_lora_rank": 256, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
_WIDE = {"intermediate_size": 1024}
_AS_ENGINES_HAVE_THEM = {
    "olmo3": {"num_hidden_layers": 4},
    "qwen3 moe": {"norm_topk_prob": True},
    "gemma3": {"num_hidden_layers": 6, "vocab_size": llama_cpp.N_TOKENS},
    "smollm3": {"num_hidden_layers": 4},
    "phi3": {"sliding_window": 512},
}
"""The engines have these settings in their code, or need a layer of each kind."""

TUNED = {
    name: (kind, own | _AS_ENGINES_HAVE_THEM.get(name, {})) for name, (kind, own) in llama_cpp.MODELS.items()
} | {
    "gpt-neox": ("gpt_neox", _WIDE),
    "bloom": ("bloom", {}),
    "glm4": ("glm4", _HEADS),
    "nemotron": ("nemotron", _GROUPED),
    "granite moe": ("granitemoe", _GROUPED | {"num_local_experts": 4, "attention_multiplier": 0.2}),
    "deepseek3": ("deepseek_v3", _ROUTED | _LATENT | {"num_key_value_heads": 4, "v_head_dim": 64}),
    "lfm2": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention", "conv"]}),
    "mamba": ("mamba", {"time_step_rank": 32}),
    "arcee": ("arcee", _HEADS),
    "hunyuan": ("hunyuan_v1_dense", _HEADS),
    "apertus": ("apertus", _GROUPED),
    "glm4 moe": ("glm4_moe", _HEADS | _ROUTED | {"num_nextn_predict_layers": 0}),
    "dots1": ("dots1", _ROUTED | {"num_key_value_heads": 4}),
}  # fmt: skip
HELD_OUT = {
    "stablelm": ("stablelm", {"num_key_value_heads": 4}),
    "falcon": ("falcon", {"intermediate_size": None, "num_kv_heads": 1}),
    "cohere2": ("cohere2", _GROUPED | {"num_hidden_layers": 4, "sliding_window": 32, "rotary_pct": 1.0}),
    "ernie4.5": ("ernie4_5", _HEADS),
    "ernie4.5 moe": (
        "ernie4_5_moe",
        _HEADS | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 256},
    ),
    "seed-oss": ("seed_oss", _HEADS),
    "helium": ("helium", _HEADS),
    "glm": ("glm", _HEADS),
    "bigcode": ("gpt_bigcode", {"n_inner": 1024, "intermediate_size": None}),
    "jais2": ("jais2", _HEADS | {"num_key_value_heads": 4}),
    "minimax m2": (
        "minimax_m2",
        _HEADS | {"num_local_experts": 16, "rotary_dim": 64},
    ),
    "granite shared": ("granitemoeshared", _GROUPED | {"shared_intermediate_size": 256}),
    "phimoe": ("phimoe", _GROUPED | {"num_local_experts": 4}),
}
"""No rule or constant was chosen with these in view."""
MODELS = TUNED | HELD_OUT


def save_model(name, folder, seed=0):
    return llama_cpp.save_tiny_model(name, folder, seed=seed, models=MODELS)


def reference_of(folder):
    """Only eager attention has every architecture's cap on the scores."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.config.use_cache = False
    return model.eval().requires_grad_(False)


def mlx_model(folder, dtype="bfloat16", bits=None):
    """Load a folder as mlx-lm does."""
    import mlx.core as mx
    from mlx_lm import utils

    config = json.loads((Path(folder) / "config.json").read_text())
    # Many of mlx-lm's models read these under the names that they had before transformers 5.
    rope = config.get("rope_parameters") or {}
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    saved = transformers.AutoConfig.from_pretrained(folder)
    older |= {key: size for key in ("num_experts", "head_dim") if (size := getattr(saved, key, None))}
    if saved.model_type == "qwen3_moe":
        older["head_dim"] = saved.hidden_size // saved.num_attention_heads
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    model, config = utils.load_model(Path(folder), model_config=older)
    model.set_dtype(getattr(mx, dtype))
    with contextlib.redirect_stdout(None):
        return utils.quantize_model(model, config, 64, bits)[0] if bits else model


@dataclass(frozen=True)
class Planted:
    text: str
    steps: str
    """The names of the right steps match this."""

    def is_at(self, name):
        return re.fullmatch(self.steps, name) is not None


def _modules(model, pattern):
    return [(path, module) for path, module in model.named_modules() if re.fullmatch(pattern, path)]


def _change_output(module, change):
    def hook(module, args, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)


def _with_weights(model, kind):
    found = [
        (path, module) for path, module in model.named_modules() if re.search(kind, type(module).__name__)
    ]
    return [(path, module) for path, module in found if [*module.parameters(recurse=False)]]


def _layer_of(path):
    return re.escape(re.match(r".*?\.\d+", path)[0])


_AT_ROTARY = r"(:query|:key|\.(query|key)_layernorm:input)"
"""Most models hand the result of their rotary step to attention, and a few to a norm."""
_ATTENTION = r".*\.\d+\.(self_attn|attn|attention|self_attention)"


def _scaled_product(model, rng):
    path, module = rng.choice(_with_weights(model, "Linear|Conv1D"))
    factor = rng.choice([0.5, 0.9, 1.1, 2])
    _change_output(module, lambda values: values * factor)
    # An engine has no step for a head that shares the embeddings' weight.
    return Planted(f"{path} times {factor}", re.escape(path) + "|output:logits" * (path == "lm_head"))


def _added_bias(model, rng):
    path, module = rng.choice(_with_weights(model, "Linear|Conv1D")[:-1])
    _change_output(module, lambda values: values + 0.05 * torch.arange(values.shape[-1]).cos())
    return Planted(f"{path} has a further bias", re.escape(path))


def _norm_epsilon(model, rng):
    path, module = rng.choice(_with_weights(model, "Norm"))
    for name in {"eps", "variance_epsilon"} & vars(module).keys():
        setattr(module, name, 0.1)
    return Planted(f"{path} has another epsilon", re.escape(path))


def _centred_norm(model, rng):
    path, module = rng.choice(_with_weights(model, "RMSNorm"))
    _change_output(module, lambda values: values - values.mean(-1, keepdim=True))
    return Planted(f"{path} centres its result", re.escape(path))


def _activation(model, rng):
    path, module = rng.choice(
        _modules(model, r".*\.\d+\..*\.(act_fn|act|activation_fn|activation|gelu_impl)")
    )
    module.forward = rng.choice([torch.relu, torch.tanh, torch.nn.functional.elu])
    owner = re.escape(path.rpartition(".")[0])
    # MLX's experts are weighted and summed by the block that holds them.
    steps = f"{re.escape(path)}|{owner}\\.\\w+:input|" + owner.removesuffix(r"\.experts") + r"(\.experts)?"
    return Planted(f"{path} is another function", steps if "experts" in path else steps.rpartition("|")[0])


def _attention_scale(model, rng):
    path, module = rng.choice([each for each in _modules(model, _ATTENTION) if hasattr(each[1], "scaling")])
    module.scaling *= 8
    return Planted(f"{path} scales its scores otherwise", rf"{re.escape(path)}(:attention|\.\w+:input)")


def _attention_mask(model, rng):
    path, module = rng.choice(_modules(model, _ATTENTION))

    def hook(module, args, kwargs):
        if torch.is_tensor(mask := kwargs.get("attention_mask")):
            too_far = torch.ones(mask.shape[-2:], dtype=torch.bool).tril(-8)
            return args, kwargs | {"attention_mask": mask.masked_fill(too_far, torch.finfo(mask.dtype).min)}
        return None

    module.register_forward_pre_hook(hook, with_kwargs=True)
    return Planted(f"{path} has a window", rf"{re.escape(path)}(:attention|\.\w+:input)")


def _rotary(model, rng):
    path, module = rng.choice(_modules(model, _ATTENTION))
    changes = {
        "turns the other way": lambda cos, sin: (cos, -sin),
        "is off": lambda cos, sin: (cos**0, 0 * sin),
    }
    text, change = rng.choice(list(changes.items()))

    def hook(module, args, kwargs):
        if isinstance(table := kwargs.get("position_embeddings"), tuple):
            return args, kwargs | {"position_embeddings": change(*table)}
        return None

    module.register_forward_pre_hook(hook, with_kwargs=True)
    return Planted(f"the rotary step of {path} {text}", re.escape(path) + _AT_ROTARY)


def _scaled_branch(model, rng):
    path, module = rng.choice(_modules(model, rf"{_ATTENTION}|.*\.\d+\.mlp"))
    _change_output(module, lambda values: values * 0.5)
    # Where the engine has no step for the branch as a whole, the next is the sum.
    return Planted(f"{path} is halved", rf"{re.escape(path)}|{_layer_of(path)}(\.\w+:input(:\w+)?)?")


def _scaled_embeddings(model, rng):
    _change_output(embeddings := model.get_input_embeddings(), lambda values: values * 16)
    path = next(path for path, module in model.named_modules() if module is embeddings)
    return Planted("the embeddings are scaled", re.escape(path))


def _capped_logits(model, rng):
    def hook(module, args, output):
        output["logits"] = output["logits"].tanh()
        return output

    model.register_forward_hook(hook)
    return Planted("the logits are capped", "output:logits")


def _routing_weights(model, rng):
    path, module = rng.choice(_modules(model, r".*\.experts"))
    module.register_forward_pre_hook(lambda module, args: (*args[:2], args[2] ** 2))
    return Planted(
        f"{path} is weighted otherwise", re.escape(path.removesuffix(".experts")) + r"(\.experts.*)?"
    )


GRAPH_FAULTS = (
    _scaled_product, _scaled_product, _added_bias, _norm_epsilon, _centred_norm, _activation,
    _attention_scale, _attention_mask, _rotary, _scaled_branch, _scaled_embeddings, _capped_logits,
    _routing_weights,
)  # fmt: skip
"""Each changes the reference, which then stands for the graph that the engine should have had.

One that does not apply to an architecture raises IndexError or KeyError, or changes no result.
"""

_SETTINGS = {
    "rope_theta": (lambda value: value / 50, ".*" + _AT_ROTARY),
    r"\w*norm_eps(ilon)?": (lambda value: 0.1, r".*([nN]orm|ln)[^.:]*"),
    "sliding_window": (lambda value: value // 2, r".*(:attention|o_proj:input)"),
    "num_experts_per_tok": (lambda value: value - 1, r".*\.(mlp|block_sparse_moe)(\.experts)?"),
    "final_logit_softcapping|logit_scale|logits_scaling": (lambda value: value / 30, "output:logits"),
}  # fmt: skip


def with_other_setting(folder, out, rng):
    """Link a model's files into `out`, beside a config in which one setting differs."""
    config = json.loads((Path(folder) / "config.json").read_text())
    rope = config.get("rope_parameters") or {}
    sections = [config, rope, *(section for section in rope.values() if isinstance(section, dict))]
    choices = [
        (section, key, *fault)
        for keys, fault in _SETTINGS.items()
        for section in sections
        for key in section
        if re.fullmatch(keys, key) and section[key]
    ]
    section, key, change, steps = rng.choice(choices)
    section[key] = change(section[key])
    Path(out).mkdir()
    (Path(out) / "config.json").write_text(json.dumps(config))
    for file in Path(folder).glob("*.safetensors"):
        (Path(out) / file.name).symlink_to(file)
    return Planted(f"{key} is {section[key]} in the reference", steps)


_DAMAGES = {
    "halved": lambda weight: weight / 2,
    "plus one": lambda weight: weight + 1,
    "with its halves swapped": lambda weight: weight.roll(len(weight) // 2, 0),
    "with its last rows zeroed": lambda weight: torch.cat([weight[:-2], 0 * weight[-2:]]),
    "transposed": lambda weight: weight.transpose(0, -1).reshape(weight.shape),
}


def with_wrong_weight(folder, out, rng):
    """Save a copy in which a weight is wrong, in one layer or in all, as a converter's bug would leave it."""
    reference = reference_of(folder)
    name = rng.choice([name for name, _ in reference.named_parameters()])
    is_everywhere = rng.random() < 0.5
    pattern = re.sub(r"(?<=\.)\d+", r"\\d+", re.escape(name)) if is_everywhere else re.escape(name)
    text, damage = rng.choice(list(_DAMAGES.items()))
    for path, weight in reference.named_parameters():
        if re.fullmatch(pattern, path):
            weight.copy_(damage(weight.clone()))
    reference.to(torch.bfloat16).save_pretrained(out)
    for file in Path(folder).glob("*.json"):
        (Path(out) / file.name).write_bytes(file.read_bytes())
    steps = pattern.rpartition(r"\.")[0]
    if reference.get_parameter(name) is getattr(reference.get_output_embeddings(), "weight", None):
        steps += "|lm_head|output:logits"
    return Planted(f"{name} {text}" + " in every layer" * is_everywhere, steps)
