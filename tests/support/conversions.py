"""Converts whole models with numpy alone, in the ways that converters do, and plants faults in them."""

import re
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

FUSIONS = [
    (("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    (("query", "key", "value"), "qkv"),
    (("gate_proj", "up_proj"), "gate_up_proj"),
]
LAYER = re.compile(r"(?<=\.)(layers|layer)\.(\d+)\.")
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass
class Conversion:
    ref: dict
    act: dict
    changes: list = field(default_factory=list)
    faults: dict = field(default_factory=dict)
    """The kind of fault, by the reference's name."""


def is_linear(name, w):
    return w.ndim >= 2 and w.dtype.kind != "i" and "embed" not in name


# Conventions


def folded(tensors):
    """Each batch norm goes into its convolution. The bias keeps the norm's name until faults are planted."""
    out = dict(tensors)
    for norm in [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]:
        conv = norm.replace("bn", "conv") if "bn" in norm else norm[:-2] + "0."
        gain, bias, mean, var = (
            out.pop(norm + part) for part in ("weight", "bias", "running_mean", "running_var")
        )
        out.pop(norm + "num_batches_tracked", None)
        factor = gain / np.sqrt(var + np.float32(1e-5))
        out[conv + "weight"] = out[conv + "weight"] * factor[:, None, None, None]
        out[norm + "bias"] = bias - mean * factor
    return out


def beside_its_convolution(name):
    return re.sub(r"bn(\d)\.bias", r"conv\1.bias", name).replace("downsample.1.bias", "downsample.0.bias")


def rotary(tensors, head):
    def paired(w):
        return w.reshape(-1, 2, head // 2, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)

    return {n: paired(w) if re.search(r"\.(q_proj|k_proj|query|key)\.", n) else w for n, w in tensors.items()}


def fused(tensors, groups):
    """Also returns each part's whole."""
    out, wholes = dict(tensors), {}
    for parts, whole in FUSIONS:
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            pieces = [out.pop(name).reshape(groups if len(parts) == 3 else 1, -1) for name in names]
            out[first.replace(parts[0], whole)] = np.concatenate(pieces, 1).reshape(
                -1, *tensors[first].shape[1:]
            )
            wholes |= dict.fromkeys(names, first.replace(parts[0], whole))
    return out, wholes


def channels_last(tensors):
    def moved(w):
        return np.ascontiguousarray(w.T if w.ndim == 2 else w.transpose(2, 3, 1, 0))

    return {name: moved(w) if is_linear(name, w) else w for name, w in tensors.items()}


def stacked(tensors, order=sorted):
    out, stacks = {}, {}
    for name, w in tensors.items():
        if found := LAYER.search(name):
            stacks.setdefault(LAYER.sub(r"\1.", name), {})[int(found[2])] = w
        else:
            out[name] = w
    return out | {name: np.stack([layers[n] for n in order(layers)]) for name, layers in stacks.items()}


def renamed(tensors, style, rng):
    if style == "prefix":
        return {f"_orig_mod.{name}": w for name, w in tensors.items()}
    words = sorted({word for name in tensors for word in re.findall("[A-Za-z]+", name)})
    aliases = {word: "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 5)) for word in words}
    aliases |= {
        "weight": "kernel" if style == "slashes" else "weight",
        "bias": "bias",
        "layers": "blk",
        "layer": "blk",
    }
    out = {re.sub("[A-Za-z]+", lambda word: aliases[word[0]], name): w for name, w in tensors.items()}
    if style == "slashes":
        out = {re.sub(r"blk\.(\d)", r"blk\1", name).replace(".", "/"): w for name, w in out.items()}
    return out


def int8(name, w):
    scale = np.maximum(np.abs(w).max(tuple(range(1, w.ndim)), keepdims=True), 1e-30) / 127
    return {name: np.rint(w / scale).astype(np.int8), f"{name}_scale": scale}


def float8(name, w):
    scale = np.float32(max(np.abs(w).max(), 1e-30) / 448)
    return {name: (w / scale).astype(ml_dtypes.float8_e4m3fn), f"{name}_scale": np.array(scale)}


def rounded_to_4_bits(name, w):
    """Stored as floats again, as an evaluation script would."""
    groups = w.reshape(-1, 32)
    scale = np.maximum(np.abs(groups).max(1, keepdims=True), 1e-30) / 7
    return {name: (np.rint(groups / scale) * scale).reshape(w.shape)}


def awq(name, w):
    groups = np.ascontiguousarray(w.T).reshape(-1, 64, len(w))
    low, high = np.minimum(groups.min(1), 0), np.maximum(groups.max(1), 0)
    scale = np.maximum((high - low) / 15, 1e-6).astype(np.float16)
    zero = np.clip(np.rint(-low / scale), 0, 15)
    codes = np.clip(np.rint(groups / scale[:, None]) + zero[:, None], 0, 15).reshape(w.shape[::-1])

    def packed(values):
        eights = values.astype(np.uint32).reshape(len(values), -1, 8)[..., AWQ_ORDER]
        return np.bitwise_or.reduce(eights << np.arange(0, 32, 4, dtype=np.uint32), -1).view(np.int32)

    module = name.removesuffix("weight")
    return {f"{module}qweight": packed(codes), f"{module}qzeros": packed(zero), f"{module}scales": scale}


# Faults. Each changes a copy of `w`, and returns None if it does not apply.


def _part(w, rng):
    start = int(rng.integers(8)) * (len(w) // 8)
    return slice(start, start + len(w) // 8)


def zeroed_rows(w, rng):
    w[_part(w, rng)] = 0
    return w


def negated_rows(w, rng):
    w[_part(w, rng)] *= -1
    return w


def one_nan(w, rng):
    w.flat[rng.integers(w.size)] = np.nan
    return w


def stale_rows(w, rng):
    """As from a buffer that was not refilled."""
    w[len(w) // 2 :][: len(w) // 4] = w[: len(w) // 4]
    return w


FAULTS = {
    "scaled": lambda w, rng: w * np.float32(rng.choice([2, 0.5, 1.5])),
    "transposed": lambda w, rng: w.swapaxes(0, 1).copy() if w.ndim > 1 and w.shape[0] == w.shape[1] else None,
    "zeroed": lambda w, rng: w * 0,
    "zeroed rows": zeroed_rows,
    "negated rows": negated_rows,
    "NaN": one_nan,
    "reversed": lambda w, rng: w[::-1].copy(),
    # `why` has no cause for these.
    "noise": lambda w, rng: w + np.float32(0.5 * w.std()) * rng.standard_normal(w.shape, np.float32),
    "shuffled": lambda w, rng: rng.permutation(w.reshape(-1)).reshape(w.shape) if w.ndim > 1 else None,
    "flipped signs": lambda w, rng: np.where(rng.random(w.shape, np.float32) < 0.1, -w, w),
    "stale rows": stale_rows,
}


def plant(tensors, faults, rng, may_drop, finite):
    names = [name for name, w in tensors.items() if w.dtype.kind == "f" and w.size > 8 and w.std() > 0]
    while True:
        kind = str(rng.choice([*FAULTS, "swapped", "swapped", "dropped"]))
        name = names[rng.integers(len(names))]
        if name in faults or (kind == "NaN" and finite) or (kind == "dropped" and not may_drop):
            continue
        if kind == "swapped":
            # With a neighbour in the same layer, or with itself in another.
            others = [
                other
                for other in names
                if other != name and other not in faults and tensors[other].shape == tensors[name].shape
                and (re.sub(r"\d", "", other) == re.sub(r"\d", "", name)
                     or other.split(".")[:-2] == name.split(".")[:-2])
            ]  # fmt: skip
            if others:
                other = others[rng.integers(len(others))]
                tensors[name], tensors[other] = tensors[other], tensors[name]
                return faults.update({name: kind, other: kind})
        elif kind == "dropped":
            del tensors[name]
            return faults.update({name: kind})
        elif (faulty := FAULTS[kind](tensors[name].copy(), rng)) is not None:
            tensors[name] = faulty
            return faults.update({name: kind})


def convert(ref, rng, n_faults, head=64, groups=3):
    """A random conversion of float32 tensors. `groups` divides the number of key and value heads."""
    result, is_convolutional = Conversion(ref, dict(ref)), any(w.ndim == 4 for w in ref.values())

    def pick(*options, chance=0.5):
        choice = options[rng.integers(len(options))] if rng.random() < chance else None
        result.changes += [getattr(choice, "__name__", choice)] if choice else []
        return choice

    folds = is_convolutional and pick("folded")
    fusion = not is_convolutional and pick("fused", "fused", "grouped", "split", chance=0.7)
    stacks = not is_convolutional and fusion != "split" and pick("stacked", chance=0.35)
    moves = pick("channels last")
    schemes = (
        [rounded_to_4_bits]
        if stacks
        else [int8, float8, rounded_to_4_bits, *[awq] * (not is_convolutional and not moves)]
    )
    scheme = pick(*schemes, chance=0.4)
    act = folded(ref) if folds else dict(ref)
    for _ in range(n_faults):
        plant(act, result.faults, rng, not (fusion or stacks), bool(scheme))
    act = {beside_its_convolution(name): w for name, w in act.items()} if folds else act
    act = rotary(act, head) if not is_convolutional and pick("rotary", chance=0.35) else act
    if fusion == "split":
        result.ref, wholes = fused(ref, 1)
        result.faults = {wholes.get(name, name): kind for name, kind in result.faults.items()}
    elif fusion:
        act = fused(act, groups if fusion == "grouped" else 1)[0]
    act = channels_last(act) if moves else act
    quantised = {name for name, w in act.items() if scheme and is_linear(name, w) and w.size % 64 == 0}
    if scheme is rounded_to_4_bits:
        act = {name: scheme(name, w)[name] if name in quantised else w for name, w in act.items()}
    act = stacked(act) if stacks else act
    names = list(act)
    if style := pick("prefix", "words", *["slashes"] * (scheme is not awq), chance=0.75):
        act = renamed(act, style, rng)
    if not scheme and pick("bfloat16", chance=0.3):
        act = {name: w.astype(ml_dtypes.bfloat16) if w.dtype.kind == "f" else w for name, w in act.items()}
    result.act = {}
    for old, (name, w) in zip(names, act.items()):
        result.act |= scheme(name, w) if old in quantised and scheme is not rounded_to_4_bits else {name: w}
    return result
