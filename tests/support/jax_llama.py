"""A Llama in plain JAX, with names of its own and no batch axis, in which faults can be planted."""

import jax
import jax.numpy as jnp
import numpy as np


def jax_llama(model, faults=(), dtype=jnp.float32):
    """From a transformers model. `faults` holds pairs of a layer and a kind."""
    config, heads = model.config, model.config.num_attention_heads
    size, group = config.hidden_size // heads, heads // config.num_key_value_heads
    weights = {name: jnp.asarray(value.float().numpy(), dtype) for name, value in model.state_dict().items()}

    def rms(x, gain, eps=config.rms_norm_eps):
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(dtype) * gain

    def rotate(x, base):
        angles = jnp.arange(len(x))[:, None] * base ** -(np.arange(0, size, 2, dtype=np.float32) / size)
        cos, sin = jnp.cos(angles)[:, None].astype(dtype), jnp.sin(angles)[:, None].astype(dtype)
        low, high = jnp.split(x, 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def mix(x, w, has):
        wq = w("self_attn.q_proj")
        q = (x @ (wq if has("untransposed") else wq.T)).reshape(len(x), -1, size)
        k, v = ((x @ w(f"self_attn.{name}_proj").T).reshape(len(x), -1, size) for name in "kv")
        base = config.rope_parameters["rope_theta"] / (10 if has("rotary") else 1)
        q, k, v = rotate(q, base), jnp.repeat(rotate(k, base), group, 1), jnp.repeat(v, group, 1)
        scores = jnp.einsum("qhd,khd->hqk", q, k) * (size**-0.5 * (1.1 if has("scale") else 1))
        seen = np.tri(len(x), dtype=bool) | has("mask")
        shares = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf).astype(jnp.float32)).astype(dtype)
        return jnp.einsum("hqk,khd->qhd", shares, v).reshape(len(x), -1) @ w("self_attn.o_proj").T

    def feed(x, w, has):
        gate = (jax.nn.gelu if has("gelu") else jnp.log if has("nan") else jax.nn.silu)(
            x @ w("mlp.gate_proj").T
        )
        return (gate * (x @ w("mlp.up_proj").T)) @ w("mlp.down_proj").T

    def block(x, layer):
        def w(name):
            return weights[f"model.layers.{layer}.{name}.weight"]

        def has(kind):
            return (layer, kind) in faults

        with jax.named_scope("mix"):
            x = x + mix(rms(x, w("input_layernorm"), 1e-3 if has("eps") else config.rms_norm_eps), w, has)
        with jax.named_scope("feed"):
            fed = feed(rms(x, w("post_attention_layernorm")), w, has)
            return fed if has("residual") else x + fed

    def forward(tokens):
        x = weights["model.embed_tokens.weight"][tokens[0]]
        for layer in range(config.num_hidden_layers):
            with jax.named_scope(f"block{layer}"):
                x = block(x, layer)
        return jnp.einsum("td,vd->tv", rms(x, weights["model.norm.weight"]), weights["lm_head.weight"])

    return forward
