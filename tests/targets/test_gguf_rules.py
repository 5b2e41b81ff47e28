"""GGUF's rules, on small files that the `gguf` package writes."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import tensorql

import tensorql as tql

gguf = pytest.importorskip("gguf")

ROLES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "input_layernorm": "attn_norm",
}
CONFIG = {"num_attention_heads": 4, "rope_theta": 1e5, "rms_norm_eps": 1e-5}
KEYS = {"rope.freq_base": 1e5, "attention.layer_norm_rms_epsilon": 1e-5}


def interleaved(w):
    return w.reshape(4, 2, 8, -1).swapaxes(1, 2).reshape(w.shape)


def source(folder, model_type):
    rng = np.random.default_rng(0)
    tensors = {
        f"model.layers.{n}.{part}.weight": rng.standard_normal(64 if "norm" in part else (64, 64), np.float32)
        for n in range(4)
        for part in ROLES
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": model_type}))
    return tensors


def converted(tensors, interleaves=False, norm_offset=0):
    found = {}
    for name, w in tensors.items():
        _, _, n, part = name.removesuffix(".weight").split(".", 3)
        w = interleaved(w) if interleaves and ROLES[part] in ("attn_q", "attn_k") else w
        found[f"blk.{n}.{ROLES[part]}.weight"] = w + np.float32(norm_offset) if w.ndim == 1 else w
    return found


def write(path, architecture, tensors, keys=KEYS, kind=None):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_float32(f"{architecture}.{key}", value)
    for name, w in tensors.items():
        own = gguf.GGMLQuantizationType[kind if kind and w.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(w.astype(np.float32), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def judged(folder, file):
    """Return the exceptions' patterns, and whether `diff --align` passes."""
    patterns = tql.why(str(folder), file).summary["exception_patterns"]
    code = tensorql("diff", str(folder), file, "--align")[0]
    return {pattern["pattern"].removeprefix("model.layers.") for pattern in patterns}, code == 0


Q_AND_K = {"{n}.self_attn.q_proj.weight", "{n}.self_attn.k_proj.weight"}
NORMS = {"{n}.input_layernorm.weight"}


@pytest.mark.parametrize(
    ("architecture", "changes", "wrong"),
    [
        ("llama", {"interleaves": True}, set()),
        ("llama", {}, Q_AND_K),
        ("llama", {"interleaves": True, "norm_offset": 1}, NORMS),
        ("qwen2", {}, set()),
        ("qwen2", {"interleaves": True}, Q_AND_K),
        ("gemma", {"norm_offset": 1}, set()),
        ("gemma", {}, NORMS),
    ],
)
def test_each_architecture_has_its_own_transforms(tmp_path, architecture, changes, wrong):
    tensors = converted(source(tmp_path / "hf", architecture), **changes)
    assert judged(tmp_path / "hf", write(tmp_path / "m.gguf", architecture, tensors)) == (wrong, not wrong)


def test_roles_that_change_places_in_every_layer(tmp_path):
    tensors = converted(source(tmp_path / "hf", "qwen2"))
    for n in range(4):
        gate, up = f"blk.{n}.ffn_gate.weight", f"blk.{n}.ffn_up.weight"
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    wrong = {"{n}.mlp.gate_proj.weight", "{n}.mlp.up_proj.weight"}
    assert judged(tmp_path / "hf", write(tmp_path / "m.gguf", "qwen2", tensors)) == (wrong, False)


@pytest.mark.parametrize(
    ("keys", "wrong"),
    [
        (KEYS | {"rope.freq_base": 500.0}, "rope.freq_base"),
        ({"attention.layer_norm_rms_epsilon": 1e-5}, "rope.freq_base"),
        (KEYS | {"attention.layer_norm_rms_epsilon": 1e-6}, "attention.layer_norm_rms_epsilon"),
        (KEYS | {"rope.scaling.factor": 2.0}, "rope.scaling.factor"),
        (KEYS | {"rope.scale_linear": 4.0}, "rope.scale_linear"),
    ],
)
def test_a_wrong_setting_fails_until_it_is_allowed(tmp_path, keys, wrong):
    file = write(tmp_path / "m.gguf", "qwen2", converted(source(tmp_path / "hf", "qwen2")), keys)
    assert judged(tmp_path / "hf", file) == ({f"metadata.qwen2.{wrong}"}, False)
    allowed = f"diff $ref $act with align = true allow value like '%{wrong}' expect bitwise"
    assert tql.connect("no-store").query(allowed, ref=str(tmp_path / "hf"), act=file).passed


def test_an_import_that_drops_the_biases_and_reorders_rows(tmp_path):
    tensors = source(tmp_path / "hf", "qwen2")
    biases = {f"blk.{n}.attn_q.bias": np.arange(64.0) + n for n in range(4)}
    file = write(tmp_path / "m.gguf", "qwen2", converted(tensors) | biases)
    imported = {name: interleaved(w) if "q_proj" in name else w for name, w in tensors.items()}
    patterns = tql.why(file, imported).summary["exception_patterns"]
    found = {pattern["pattern"]: (pattern["status"], pattern["cause"]) for pattern in patterns}
    assert found == {
        "blk.{n}.attn_q.bias": ("missing", "unknown"),
        "blk.{n}.attn_q.weight": ("missing", "rotary"),
    }


def test_an_architecture_with_no_rules_is_said_to_be_unchecked(tmp_path):
    file = write(
        tmp_path / "m.gguf", "falcon", converted(source(tmp_path / "hf", "falcon"), interleaves=True)
    )
    gate = tql.diff(str(tmp_path / "hf"), file, align=True, expect="bitwise")
    assert gate.passed is False and "GGUF's rules for 'falcon' are not known" in " ".join(gate.warnings)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_quantised_tensor_is_held_to_its_own_values_and_not_to_its_peers(tmp_path, kind):
    rng = np.random.default_rng(0)
    weights = [rng.standard_t(3 if n == 0 else 1000, (128, 256)).astype(ml_dtypes.bfloat16) for n in range(8)]
    ref = {f"model.layers.{n}.self_attn.v_proj.weight": w for n, w in enumerate(weights)}

    def exceptions(changed):
        tensors = {f"blk.{n}.attn_v.weight": w for n, w in enumerate(changed)}
        return tql.why(ref, write(tmp_path / "m.gguf", "llama", tensors, kind=kind)).summary["exceptions"]

    assert exceptions(weights) == []
    # No vote can find a mistake that every layer has.
    size = {"Q8_0": 0.03, "Q4_0": 0.4}[kind]
    assert (
        len(exceptions([w + size * w.astype(float).std() * rng.standard_normal(w.shape) for w in weights]))
        == 8
    )


@pytest.mark.parametrize("fault", [None, "rotary", "scaled"])
def test_the_gate_for_a_quantised_file(tmp_path, fault):
    tensors = converted(source(tmp_path / "hf", "llama"), interleaves=fault != "rotary")
    if fault == "scaled":
        tensors["blk.1.attn_v.weight"] = tensors["blk.1.attn_v.weight"] * np.float32(1.12)
    file = write(tmp_path / "m.gguf", "llama", tensors, kind="Q4_0")
    gate = tql.why(str(tmp_path / "hf"), file, align=True, expect="not exception")
    n_wrong = {None: 0, "rotary": 8, "scaled": 1}[fault]
    assert (gate.passed, len(gate.summary["exceptions"])) == (not fault, n_wrong)
    assert len(tql.why(str(tmp_path / "hf"), file).summary["exceptions"]) == n_wrong


def test_a_file_with_fused_attention_passes_in_either_order(tmp_path):
    tensors = converted(source(tmp_path / "hf", "llama"), interleaves=True)
    for n in range(4):
        parts = [tensors.pop(f"blk.{n}.attn_{part}.weight") for part in "qkv"]
        tensors[f"blk.{n}.attn_qkv.weight"] = np.concatenate(parts)
    sides = [str(tmp_path / "hf"), write(tmp_path / "m.gguf", "llama", tensors)]
    for pair in (sides, sides[::-1]):
        assert tql.diff(*pair, align=True, expect="bitwise").passed
