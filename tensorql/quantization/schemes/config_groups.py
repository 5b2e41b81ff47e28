"""Find which of the `config_groups` of compressed-tensors may hold a layer's settings."""

from __future__ import annotations

import re
from dataclasses import field

from tensorql.core.records import dataclass
from tensorql.quantization.config import QuantizationConfig, matches
from tensorql.quantization.schemes.layer import Layer

_CLASS_NAME = re.compile(r"[A-Z]\w*")

Groups = list[QuantizationConfig]


@dataclass
class _Targets:
    by_name: dict[str, QuantizationConfig] = field(default_factory=dict)
    by_pattern: dict[str, QuantizationConfig] = field(default_factory=dict)
    of_classes: Groups = field(default_factory=list)
    """A checkpoint does not record the classes of its modules, so any of these may be a layer's."""
    renamed: Groups = field(default_factory=list)
    """These target a path that no tensor has. transformers saves many models under other paths."""


def groups_of(layer: Layer) -> tuple[Groups, Groups]:
    """Return the groups that seem to target the layer, and those that may do so under another name."""
    targets = layer.config.remembered("targets", lambda: _targets(layer))
    if layer.module in targets.by_name:
        return [targets.by_name[layer.module]], []
    matched = [group for pattern, group in targets.by_pattern.items() if matches(pattern, layer.module)]
    return matched or targets.of_classes, targets.renamed


def _targets(layer: Layer) -> _Targets:
    every = layer.config.under("config_groups")
    groups = [every.under(key) for key in every.keys() if every.has(f"{key}.weights")]  # noqa: SIM118
    names = (name.removeprefix(layer.folder) for name in layer.rows if name.startswith(layer.folder))
    modules = {name.rpartition(".")[0] for name in names}
    found = _Targets()
    for group in groups:
        if isinstance(group.values.get("targets"), str):  # Of a very long list, only a digest is kept.
            found.renamed.append(group)
        else:
            _add(found, group, modules)
    return found


def _add(found: _Targets, group: QuantizationConfig, modules: set[str]) -> None:
    """As in the library, the later of two groups with the same target has it."""
    targets = group.items("targets", str)
    patterns = [target.removeprefix("re:") for target in targets if target.startswith("re:")]
    names = [target for target in targets if not target.startswith("re:")]
    found.by_pattern.update(dict.fromkeys(patterns, group))
    found.by_name.update(dict.fromkeys(names, group))
    unmatched_names = [name for name in names if name not in modules]
    if any(map(_CLASS_NAME.fullmatch, unmatched_names)):
        found.of_classes.append(group)
    paths_match = all(map(_CLASS_NAME.fullmatch, unmatched_names))
    patterns_match = all(any(matches(pattern, module) for module in modules) for pattern in patterns)
    if not paths_match or not patterns_match:
        found.renamed.append(group)
