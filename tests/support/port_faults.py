"""Faults to plant in a port of SmolLM2."""

import copy

from torch import nn


def with_five_faults(reference, dtype):
    port = copy.deepcopy(reference).to(dtype)
    layers = port.model.layers
    layers[0].input_layernorm.variance_epsilon = 1e-3
    layers[4].self_attn.scaling *= 1.1
    layers[9].mlp.act_fn = nn.GELU()
    layers[20].mlp.down_proj.weight.data[7] *= -1
    layers[25].post_attention_layernorm.weight.data *= 1.03
    return port
