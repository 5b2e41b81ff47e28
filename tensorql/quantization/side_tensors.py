"""Other tensors lie beside a layer's codes. One that its scheme has not used makes the weight `unchecked`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Sequence

from tensorql.quantization.activations import kind_by_name
from tensorql.quantization.scaled import UnknownLayout
from tensorql.quantization.schemes.layer import Layer

_BIASES = ("{module}bias", "{module}e_score_correction_bias", "{module}expert_bias")
"""The last two belong to the router of a mixture of experts."""
_LAST_CHARACTER = chr(0x10FFFF)


def side_tensors(layers: Sequence[Layer]) -> list[list[str]]:
    """Return the tensors of each layer's module, bar its bias and activation scales.

    All share one checkpoint.
    """
    names = sorted(layers[0].rows)
    stems = sorted((stem, at) for at, layer in enumerate(layers) for stem in _stems(layer))
    owners: dict[str, int] = {}
    for stem, at in stems:  # A module within another comes later, and so keeps its own tensors.
        within = names[bisect_left(names, stem) : bisect_left(names, stem + _LAST_CHARACTER)]
        owners.update(dict.fromkeys(within, at))
    for layer in layers:
        owners.pop(layer.codes_name, None)
    found: list[list[str]] = [[] for _ in layers]
    for name, at in owners.items():
        if kind_by_name(name) is None and not _is_bias(layers[at], name):
            found[at].append(name)
    return found


def refuse_others(layer: Layer, beside: Sequence[str], known: Collection[str]) -> None:
    for name in beside:
        if name not in known:
            # With no module in it, one reason serves every layer that has such a tensor.
            part = name.removeprefix(layer.name_of("{module}"))
            raise UnknownLayout(f"it has a tensor {part}, whose part in the weight is not known")


def _is_whole_module(layer: Layer) -> bool:
    """Stacked experts are instead parameters such as `experts.down_proj`, several to a module."""
    return layer.name_of("{leaf}") == "weight"


def _stems(layer: Layer) -> list[str]:
    templates = ["{module}"] if _is_whole_module(layer) else ["{weight}_", "{weight}.", "{module}_{leaf}_"]
    return [layer.name_of(template) for template in templates]


def _is_bias(layer: Layer, name: str) -> bool:
    templates = _BIASES if _is_whole_module(layer) else ("{weight}_bias",)
    return any(name == layer.name_of(template) for template in templates)
