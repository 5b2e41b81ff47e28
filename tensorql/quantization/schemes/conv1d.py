"""GPT-2's `Conv1D` keeps its weight as inputs by outputs. Quantisers transpose it and pack a `Linear`."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from tensorql.core.parts import PlainValue
from tensorql.core.tensor import Tensor
from tensorql.quantization.scaled import UnknownLayout
from tensorql.quantization.schemes.layer import Layer
from tensorql.views.operations.permute import transposed

_MODULE_NAMES = ("c_attn", "q_attn", "kv_attn", "c_proj", "c_fc", "c_fc2")
_WITH_CONV1D = {
    "btlm",
    "clvp",
    "clvp_decoder",
    "decision_transformer",
    "gpt-sw3",
    "gpt2",
    "imagegpt",
    "jais",
    "openai-gpt",
}
_WITH_LINEAR = {"codeshell", "gpt_bigcode"}
"""These model types have all of GPT-2's names, for `Linear` modules."""
_MODEL_TYPE = re.compile(r"((?:[^.]+\.)*?)config\.(?:(.+)\.)?model_type")


def as_in_model(layer: Layer, weight: Tensor) -> Tensor:
    """Turn a weight of outputs by inputs to the order of axes that the unquantised model has."""
    if layer.module.rpartition(".")[2] not in _MODULE_NAMES:
        return weight
    model_types = _model_types(layer)
    if model_types & _WITH_CONV1D:
        return transposed(weight)
    if model_types & _WITH_LINEAR or not _is_in_gpt2_block(layer):
        return weight
    raise UnknownLayout(
        "it is named like GPT-2's Conv1D, which is packed transposed, "
        "and no known model_type in a config.json says whether it is one"
    )


def _model_types(layer: Layer) -> set[PlainValue]:
    """Return the types in the nearest config. An encoder or a decoder may have a section of its own in it."""
    by_folder = layer.config.remembered("model types", lambda: _model_types_by_folder(layer.values))
    folders = [folder for folder in by_folder if layer.name.startswith(folder)]
    if not folders:
        return set()
    folder = max(folders, key=len)
    by_section = by_folder[folder]
    section = layer.name.removeprefix(folder).partition(".")[0]
    return {by_section[section]} if section in by_section else set(by_section.values())


def _model_types_by_folder(values: Mapping[str, PlainValue]) -> dict[str, dict[str | None, PlainValue]]:
    found: dict[str, dict[str | None, PlainValue]] = {}
    for name, value in values.items():
        if name.endswith("model_type") and (match := _MODEL_TYPE.fullmatch(name)):
            found.setdefault(match[1], {})[match[2]] = value
    return found


def _is_in_gpt2_block(layer: Layer) -> bool:
    """GPT-Neo, Qwen, StarCoder2 and CLIP have some of its names, but not both of these."""
    block = "".join(f"{part}." for part in layer.name.split(".")[:-3])
    has_names = all(
        any(f"{block}{module}.{codes}" in layer.rows for codes in ("weight", "qweight"))
        for module in ("attn.c_attn", "mlp.c_fc")
    )
    biases = [layer.rows.get(f"{block}attn.{module}.bias") for module in ("c_attn", "c_proj")]
    if not has_names or None in biases:
        return has_names
    # GPT-2 has a key and a value for each query, where GPTBigCode usually shares them.
    n_fused, n_embedding = layer.snapshot.catalog.numel[np.array(biases)].tolist()
    return bool(n_fused == 3 * n_embedding)
