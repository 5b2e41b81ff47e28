"""An adapter's tensors are sorted by the tensor of the base that they change, and named as the base does."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import field

from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.views.steps.draft import ViewDraft
from tensorql.views.steps.lora_config import LoraConfig

_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table_side>[AB]))")
_LORA_BIAS = ".lora_B.bias"
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state(_[0-9]+)?)\.")


@dataclass(frozen=True)
class LowRank:
    """This update is `scale * up @ down`. PEFT calls the factors B and A."""

    down: Tensor
    up: Tensor
    scale: float
    is_embedding: bool


@dataclass(frozen=True)
class BiasShift:
    shift: Tensor
    scale: float


@dataclass
class Change:
    """A change is all that the adapter holds for one tensor of the base."""

    key: str
    """`key` is the name of one of its tensors in the adapter, for messages."""
    saved: Tensor | None = None
    """`saved` stands in for the base's values, as a trained bias or a resized embedding does."""
    copy: Tensor | None = None
    """`copy` comes from `modules_to_save`. It overrides `saved`, and a tied weight does not follow it."""
    updates: list[LowRank | BiasShift] = field(default_factory=list)


def adapter_tensors(adapter: Snapshot) -> tuple[dict[str, Tensor], list[str]]:
    """Return the adapter's tensors, and the names of the others in its folder, which PEFT does not load."""
    draft = ViewDraft(adapter)
    marker = "adapter_config.peft_type"
    nested = tuple(name.removesuffix(marker) for name in adapter.plain_values if name.endswith(f".{marker}"))
    tensors = {}
    others = []
    for row, name in enumerate(draft.names):
        if not name.startswith(_WRAPPER) and (name.startswith(nested) or _TRAINER_STATE.match(name)):
            others.append(name)
        else:
            tensors[name] = draft.tensor(row)
    if not tensors:
        raise TensorQLError("the adapter holds no tensors")
    return tensors, others


def changes_of(tensors: Mapping[str, Tensor], config: LoraConfig) -> dict[str, Change]:
    """Return the changes by the names that the model had when the adapter was trained."""
    changes: dict[str, Change] = {}
    factors: defaultdict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)

    def change(name: str, key: str) -> Change:
        return changes.setdefault(name, Change(key))

    for key, tensor in tensors.items():
        name = key.removeprefix(_WRAPPER)
        if found := _FACTOR.fullmatch(name):
            factors[found["module"], not found["side"]][found["side"] or found["table_side"]] = tensor
            change(f"{found['module']}.weight", key)
        elif name.endswith(_LORA_BIAS):
            module = name.removesuffix(_LORA_BIAS)
            change(f"{module}.bias", key).updates.append(BiasShift(tensor, config.scale(module)))
        elif ".lora_" in name:
            raise TensorQLError(f"the adapter's '{key}' is no part of plain LoRA")
        elif ".original_module." in name:
            change(name.replace(".original_module.", "."), key).saved = tensor
        elif config.saves_whole(name):
            # Saving the embedding layers writes such a module's tensors again, under this longer name.
            change(re.sub(r"\.(modules_to_save|base_layer)(?=\.)", "", name), key).copy = tensor
        else:
            change(name.replace(".base_layer.", "."), key).saved = tensor
    for (module, is_embedding), pair in factors.items():
        changes[f"{module}.weight"].updates.append(_low_rank(module, pair, is_embedding, config))
    return changes


def _low_rank(module: str, pair: Mapping[str, Tensor], is_embedding: bool, config: LoraConfig) -> LowRank:
    if absent := {"A", "B"} - pair.keys():
        raise TensorQLError(f"the adapter lacks the factor lora_{absent.pop()} of '{module}'")
    down = pair["A"]
    up = pair["B"]
    if len(down.shape) < 2 or up.shape[1:] != (down.shape[0], *[1] * (len(down.shape) - 2)):
        shapes = f"A is {list(down.shape)} and B is {list(up.shape)}"
        hints = ["a grouped convolution cannot be merged"] if len(down.shape) > 2 else []
        raise TensorQLError(f"the factors of '{module}' do not fit each other: {shapes}", hints=hints)
    if down.shape[0] != (rank := config.rank.of(module)):
        raise TensorQLError(f"'{module}' has rank {down.shape[0]}, but adapter_config.json gives it {rank}")
    return LowRank(down, up, config.scale(module), is_embedding)


def named_as_base(changes: Mapping[str, Change], names: Collection[str]) -> dict[str, Change]:
    """A checkpoint may lack the prefix that a model with a head puts on its body, or may add it."""
    updated = [name for name, change in changes.items() if change.updates]
    rename = _renaming(updated or list(changes), names)
    renamed: dict[str, Change] = {}
    for name, change in changes.items():
        own = name if name in names and rename(name) not in names else rename(name)
        if (other := renamed.setdefault(own, change)) is not change:
            raise TensorQLError(f"the adapter's '{other.key}' and '{change.key}' would both change '{own}'")
    return renamed


def _renaming(wanted: Collection[str], names: Collection[str]) -> Callable[[str], str]:
    """One prefix serves the whole adapter, so that it cannot be spread over several parts of a model."""
    if any(name in names for name in wanted):
        return lambda name: name
    fits: Counter[tuple[str, str]] = Counter()
    for name in wanted:
        fits.update((prefix, "") for prefix, rest in _cuts(name) if rest in names)
    lookup = set(wanted)
    for name in names:
        fits.update(("", prefix) for prefix, rest in _cuts(name) if rest in lookup)
    most = max(fits.values(), default=0)
    best = [prefixes for prefixes, count in fits.items() if count == most]
    if len(best) > 1:
        prefixes = some_of([removed or added for removed, added in best])
        hint = "keep or rename the part of the base that the adapter belongs to first"
        raise TensorQLError(f"the adapter fits the base under several prefixes: {prefixes}", hints=[hint])
    removed, added = best[0] if best else ("", "")
    return lambda name: added + name.removeprefix(removed)


def _cuts(name: str) -> list[tuple[str, str]]:
    """Return each prefix with the rest, which keeps a module's name. A layer's number is never a prefix."""
    parts = name.split(".")
    cuts = []
    for at in range(1, len(parts) - 1):
        if parts[at - 1].isdigit():
            break
        cuts.append((".".join(parts[:at]) + ".", ".".join(parts[at:])))
    return cuts
