"""Faults that ports really have, each planted in one module of a transformers model."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

_ACTIVATIONS = [nn.ReLU(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU()]
_BLOCKS = ("LlamaDecoderLayer", "GPT2Block", "Dinov2Layer", "WhisperEncoderLayer", "WhisperDecoderLayer")
_HEAD = 32


def _is_activation(path, module):
    return isinstance(module, nn.ReLU | nn.GELU | nn.SiLU) or type(module).__name__.endswith("Activation")


def _activation(module, rng):
    probe = torch.linspace(-3, 3, 99)
    others = [other for other in _ACTIVATIONS if not torch.allclose(other(probe), module(probe), atol=1e-5)]
    module.forward = others[rng.integers(len(others))].forward


def _epsilon(module, rng):
    attribute = "eps" if hasattr(module, "eps") else "variance_epsilon"
    others = [eps for eps in (1e-6, 1e-5, 1e-3) if eps != getattr(module, attribute)]
    setattr(module, attribute, others[rng.integers(len(others))])


def _attention_scale(module, rng):
    module.scaling *= rng.choice([1.02, 1.1, 2**0.5]).item()


def _weight_scale(module, rng):
    module.weight.data *= rng.choice([1.01, 1.03, 2]).item()


def _mask(module, rng):
    """A causal layer sees the future, and any other sees the padding."""
    forward, module.is_causal = module.forward, False

    def unmasked(hidden_states, *args, **kwargs):
        return forward(hidden_states, *[None] * len(args), **{**kwargs, "attention_mask": None})

    module.forward = unmasked


def _is_masked(path, module):
    return getattr(module, "is_causal", False) or type(module).__name__ == "BertSelfAttention"


def _rotary_base(module, rng):
    module.inv_freq = module.inv_freq ** rng.choice([0.8, 1.2]).item()


def _padding(module, rng):
    module.padding_mode = str(rng.choice(["reflect", "replicate", "circular"]))


def _bias(module, rng):
    module.bias.data.zero_()


def _residual(module, rng):
    forward, kind = module.forward, type(module).__name__
    if kind in ("BertSelfOutput", "BertOutput"):
        module.forward = lambda hidden, residual: module.LayerNorm(module.dropout(module.dense(hidden)))
    elif kind == "ResNetBottleNeckLayer":
        module.forward = lambda hidden: module.activation(module.layer(hidden))
    else:
        module.forward = lambda hidden, *args, **kwargs: forward(hidden, *args, **kwargs) - hidden


def _has_residual(path, module):
    return type(module).__name__ in (*_BLOCKS, "BertSelfOutput", "BertOutput", "ResNetBottleNeckLayer")


def _heads(module, rng):
    weight = module.weight.data if isinstance(module, nn.Linear) else module.weight.data.T
    weight[: 4 * _HEAD] = weight[: 4 * _HEAD].roll(2 * _HEAD, 0)


def _projects_heads(path, module):
    return path.endswith(("q_proj", "k_proj", "v_proj", ".query", ".key", ".value", "c_attn"))


KINDS = {
    "activation": (_is_activation, _activation),
    "epsilon": (lambda _, m: hasattr(m, "eps") or hasattr(m, "variance_epsilon"), _epsilon),
    "attention scale": (lambda _, m: isinstance(getattr(m, "scaling", None), float), _attention_scale),
    "weight scale": (lambda _, m: "Norm" in type(m).__name__, _weight_scale),
    "mask": (_is_masked, _mask),
    "rotary base": (lambda _, m: hasattr(m, "inv_freq"), _rotary_base),
    "padding": (lambda _, m: isinstance(m, nn.Conv1d | nn.Conv2d) and any(m.padding), _padding),
    "dropped bias": (lambda _, m: isinstance(getattr(m, "bias", None), nn.Parameter), _bias),
    "dropped residual": (_has_residual, _residual),
    "swapped heads": (_projects_heads, _heads),
}
"""For each, which modules can have it, and how it is planted."""


@dataclass(frozen=True)
class Fault:
    kind: str
    path: str
    seed: int

    def plant(self, module):
        KINDS[self.kind][1](module, np.random.default_rng(self.seed))
        return module


def draw_faults(model, count, rng):
    """Each in a module of its own."""
    sites = {
        kind: [p for p, m in model.named_modules() if p and fits(p, m)] for kind, (fits, _) in KINDS.items()
    }
    kinds, faults = [kind for kind, paths in sites.items() if paths], {}
    while len(faults) < count:
        kind = kinds[rng.integers(len(kinds))]
        path = sites[kind][rng.integers(len(sites[kind]))]
        faults[path] = Fault(kind, path, int(rng.integers(1 << 30)))
    return list(faults.values())


def port_of(reference, dtype, faults=()):
    port = copy.deepcopy(reference).to(dtype)
    for fault in faults:
        fault.plant(port.get_submodule(fault.path))
    return port


def with_five_faults(reference, dtype):
    """For SmolLM2."""
    port = port_of(reference, dtype)
    layers = port.model.layers
    layers[0].input_layernorm.variance_epsilon = 1e-3
    layers[4].self_attn.scaling *= 1.1
    layers[9].mlp.act_fn = nn.GELU()
    layers[20].mlp.down_proj.weight.data[7] *= -1
    layers[25].post_attention_layernorm.weight.data *= 1.03
    return port


def blamed_module(model, name):
    """The module whose own code computes the row of this name."""
    path = name.partition(":")[0].partition("@")[0]
    if not name.endswith(":input"):
        return path
    path = path.rpartition(".")[0]
    while isinstance(model.get_submodule(path), nn.ModuleList):
        path = path.rpartition(".")[0]
    return path
