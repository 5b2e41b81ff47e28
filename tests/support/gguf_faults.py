"""Runs llama.cpp's converter with faults planted in it. `llama_cpp.convert` starts this as a script.

A fault changes the tensors or the keys that the converter is about to write.
"""

import json
import os
import re
import sys
import traceback
from pathlib import Path

import numpy as np


def _changed(role, change):
    def plant(tensors, config):
        found = {name: change(w, config) for name, w in tensors.items() if re.fullmatch(role, _role(name))}
        return {name: w for name, w in found.items() if w is None or not np.array_equal(w, tensors[name])}

    return plant


def _swapped(first, second):
    def plant(tensors, config):
        pairs = [(name, name.replace(first, second)) for name in tensors if _role(name) == f"{first}.weight"]
        pairs = [(a, b) for a, b in pairs if b in tensors and tensors[a].shape == tensors[b].shape]
        return {name: tensors[other] for pair in pairs for name, other in (pair, pair[::-1])}

    return plant


def _role(name):
    return re.sub(r"^blk\.\d+\.", "", name)


def _layers_off_by_one(tensors, config):
    names = [name for name in tensors if _role(name) == "attn_output.weight"]
    return {name: tensors[other] for name, other in zip(names, np.roll(names, 1))}


def _regrouped(w, *grid):
    return w.reshape(*grid, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _by_query_heads(w, config):
    heads = config["num_attention_heads"]
    return w if len(w) % (2 * heads) else _regrouped(w, heads, 2, -1)


def _with_tail_zeroed(w, config):
    return np.concatenate([w[:-2], 0 * w[-2:]])


TENSOR_FAULTS = {
    "q and k interleaved": _changed(r"attn_[qk]\..*", lambda w, c: _regrouped(w, -1, 2, _head_size(c) // 2)),
    "q and k in halves": _changed(r"attn_[qk]\..*", lambda w, c: _regrouped(w, -1, _head_size(c) // 2, 2)),
    "k by the count of q heads": _changed(r"attn_k\.weight", _by_query_heads),
    "qkv by head": _changed(r"attn_qkv\.weight", lambda w, c: _regrouped(w, 1, 4, -1)),
    "norms plus one": _changed(r"attn_norm\.weight|layer_output_norm\.weight", lambda w, c: w + 1),
    "norms minus one": _changed(r"(ffn|attn_output)_norm\.weight", lambda w, c: w - 1),
    "output transposed": _changed(r"attn_output\.weight", lambda w, c: w.T),
    "down scaled": _changed(r"ffn_down(_exps)?\.weight", lambda w, c: w / 2),
    "embeddings scaled": _changed(r"token_embd\.weight", lambda w, c: w * 16),
    "biases dropped": _changed(r"attn_(v|qkv)\.bias", lambda w, c: None),
    "up dropped": _changed(r"ffn_up(_exps)?\.weight", lambda w, c: None),
    "last rows zeroed": _changed(r"attn_(v|qkv)\.weight", _with_tail_zeroed),
    "halves of up swapped": _changed(r"ffn_up\.weight", lambda w, c: np.roll(w, len(w) // 2, 0)),
    "experts reversed": _changed(r"ffn_down_exps\.weight", lambda w, c: w[::-1]),
    "gate and up swapped": _swapped("ffn_gate", "ffn_up"),
    "gate and up of experts swapped": _swapped("ffn_gate_exps", "ffn_up_exps"),
    "k and v swapped": _swapped("attn_k", "attn_v"),
    "norms swapped": _swapped("attn_norm", "ffn_norm"),
    "layers off by one": _layers_off_by_one,
}
SETTING_FAULTS = {
    "rotary base": (r"rope\.freq_base", lambda value: value * 10),
    "rotary base dropped": (r"rope\.freq_base", lambda value: None),
    "rotary width": (r"rope\.dimension_count", lambda value: value // 2),
    "rotary scaling dropped": (r"rope\.scaling\.factor", lambda value: None),
    "epsilon": (r"attention\.layer_norm(_rms)?_epsilon", lambda value: value * 10),
    "heads": (r"attention\.head_count", lambda value: value * 2),
    "key heads": (r"attention\.head_count_kv", lambda value: value * 2),
    "window": (r"attention\.sliding_window", lambda value: value * 2),
    "context": (r"context_length", lambda value: value // 2),
    "experts used": (r"expert_used_count", lambda value: value - 1),
    "soft cap": (r"final_logit_softcapping", lambda value: value + 20),
    "end of text": (r"ggml\.eos_token_id", lambda value: value + 7),
}


def _with_tensor_fault(model, fault, layer, changed):
    """The converter's own results are gathered first, since a swap needs two of them."""
    import torch

    results = []
    for name, tensor in model.get_tensors():
        numbers = (int(part) for part in name.split(".") if part.isdecimal())
        results += model.modify_tensors(tensor.float(), name, next(numbers, None))
    results = {name: tensor.numpy() for name, tensor in results}
    faulty = TENSOR_FAULTS[fault](results, model.hparams)
    faulty = {name: w for name, w in faulty.items() if layer is None or name.startswith(f"blk.{layer}.")}
    changed += faulty
    kept = {name: torch.from_numpy(w.copy()) for name, w in (results | faulty).items() if w is not None}
    modify = model.modify_tensors
    model.get_tensors = lambda: iter(kept.items())
    model.modify_tensors = lambda w, name, bid: [(name, w)] if name in kept else modify(w, name, bid)


def _with_setting_fault(model, fault, changed):
    pattern, change = SETTING_FAULTS[fault]
    add = model.gguf_writer.add_key_value

    def add_wrongly(key, value, *rest, **named):
        is_default = change(value) is None and value == 10_000 if re.fullmatch(pattern, _key(key)) else True
        if not is_default and change(value) != value:
            changed.append(key)
            value = change(value)
        if value is not None:
            add(key, value, *rest, **named)

    model.gguf_writer.add_key_value = add_wrongly


def _key(key):
    return key.partition(".")[2]


def _convert(job):
    import conversion
    import gguf

    folder = Path(job["model"])
    config = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
    file_type = gguf.LlamaFileType[job.get("type", "MOSTLY_F16")]
    model = kind(folder, file_type, Path(job["out"]), eager=True, **job.get("options", {}))
    if config["vocab_size"] < 1000:
        # The converter knows real tokenizers by their hashes, and a tiny model's is none of those.
        model.get_vocab_base_pre = lambda tokenizer: "default"
        if config["model_type"] != "bert":
            model.set_vocab = model._set_vocab_gpt2
    changed = []
    if job.get("fault") in TENSOR_FAULTS:
        _with_tensor_fault(model, job["fault"], job.get("layer"), changed)
    elif job.get("fault"):
        _with_setting_fault(model, job["fault"], changed)
    model.write()
    return list(dict.fromkeys(changed))


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        folder, jobs = json.loads(line)
        os.chdir(folder)
        try:
            answer = [_convert(job) for job in jobs], None
        except Exception:
            answer = None, traceback.format_exc()
        print(json.dumps(answer), file=answers, flush=True)
