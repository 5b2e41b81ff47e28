"""The `merge` step adds a PEFT LoRA adapter to the weights of a base, as `merge_and_unload` does."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from tensorql.core.errors import TensorQLError, did_you_mean, some_of
from tensorql.core.labels import labelled
from tensorql.core.parts import PlainValue
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.language import ast, values
from tensorql.names.hints import MAX_SUGGESTED_FROM
from tensorql.quantization.step import looks_quantized
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.cast import cast
from tensorql.views.operations.matmul import matmul
from tensorql.views.operations.permute import transposed
from tensorql.views.operations.reshape import reshaped
from tensorql.views.operations.undecodable import over
from tensorql.views.steps.draft import ViewDraft, making
from tensorql.views.steps.lora_adapter import (
    BiasShift,
    Change,
    LowRank,
    adapter_tensors,
    changes_of,
    named_as_base,
)
from tensorql.views.steps.lora_config import LoraConfig, read_config

_OUTSIDE_LAYERS = r"(?:[^.0-9][^.]*\.)*"
_EMBEDDING = re.compile(
    rf"{_OUTSIDE_LAYERS}(embed_tokens|embed_in|wte|(word_|tok_)?embeddings|tokens_embed|shared)\.weight"
)
_OUTPUT_LAYER = re.compile(
    rf"({_OUTSIDE_LAYERS}(lm_head(\.decoder)?|predictions\.decoder|embed_out|output_projection)"
    r"|vocab_projector|proj_out|decoder)\.weight"
)
"""A checkpoint does not say which weights are tied, so these are the names that transformers gives them."""
_GPT2_LAYER = re.compile(r"(?P<parent>(.*\.)?)(c_attn|q_attn|c_proj|c_fc)\.weight")
_TIED = "tie_word_embeddings"


def merge(resolve: Callable[[str], Snapshot], base: Snapshot, node: ast.Node) -> Snapshot:
    """Each member of a series takes the same adapter."""
    if not (source := values.text(node, "an adapter")):
        raise TensorQLError("an adapter's name cannot be empty")
    adapter = _single(resolve(source))
    config = read_config(adapter)
    tensors, others = adapter_tensors(adapter)
    changes = changes_of(tensors, config)
    if looks_quantized(base):
        raise TensorQLError("the base is still quantised", hints=["put '| dequantize' before merge"])
    draft = ViewDraft(base)
    if others:
        draft.warnings.append(f"not merged, as no part of the adapter beside them: {some_of(others)}")
    settings = dict(base.plain_values)
    for at, rows in _members(draft):
        _Model(draft, rows, at, settings, config).merge(changes)
    return replace(draft.snapshot(), plain_values=settings)


def _single(adapter: Snapshot) -> Snapshot:
    for key in adapter.catalog.coordinates:
        present = adapter.catalog.values_of(key)
        if len(present) > 1:
            hint = f"pin it first, as in: let adapter = adapters[{key}=…]"
            raise TensorQLError(
                f"merge takes one adapter, and this has several values of {key}", hints=[hint]
            )
        for value in present:
            adapter = adapter.with_values_at(key, value)
    return adapter


def _members(draft: ViewDraft) -> list[tuple[dict[str, Any], dict[str, int]]]:
    """Return the coordinates of each member of a series, with its rows by name."""
    members: defaultdict[tuple[tuple[str, Any], ...], dict[str, int]] = defaultdict(dict)
    for row in draft.rows():
        members[tuple(draft.coordinates_at(row).items())][draft.names[row]] = row
    return [(dict(at), rows) for at, rows in members.items()] or [({}, {})]


class _Model:
    """A model is one member of the base. It edits its rows of the draft, and its keys of `settings`."""

    def __init__(
        self,
        draft: ViewDraft,
        rows: Mapping[str, int],
        at: Mapping[str, Any],
        settings: dict[str, PlainValue],
        config: LoraConfig,
    ) -> None:
        self.draft = draft
        self.rows = rows
        self.at = at
        self.settings = settings
        self.config = config

    def merge(self, by_own_names: Mapping[str, Change]) -> None:
        changes = named_as_base(by_own_names, self.rows)
        self._settle_ties(changes)
        self._refuse_strays(changes)
        layouts = self._layouts_by_shape(changes)
        merged = {}
        for name, change in changes.items():
            with making(partial(labelled, name, self.at)):
                merged[name] = self._merged(name, change, layouts)
        for name, tensor in merged.items():
            self._put(name, tensor)

    def _tensor(self, name: str) -> Tensor | None:
        return self.draft.tensor(self.rows[name]) if name in self.rows else None

    def _put(self, name: str, tensor: Tensor) -> None:
        before = self._tensor(name)
        if before is None:
            self.draft.add(name, tensor, self.at, lambda row: "skip it first")
            return
        if _EMBEDDING.fullmatch(name) and before.shape != tensor.shape:
            for label in self._labels("vocab_size"):
                self.settings[label] = tensor.shape[0]
        self.draft.set_tensors({self.rows[name]: tensor})

    def _labels(self, key: str) -> list[str]:
        """Return the plain values that hold a key of the model's config."""
        labels = (labelled(f"{section}.{key}", self.at) for section in ("config", "config.text_config"))
        return [label for label in labels if label in self.settings]

    def _refuse_strays(self, changes: Mapping[str, Change]) -> None:
        """Only `modules_to_save` may bring a new tensor, such as a classifier."""
        strays = [name for name, change in changes.items() if name not in self.rows and change.copy is None]
        if not strays:
            return
        keys = some_of([changes[name].key for name in strays])
        wanted = labelled(strays[0], self.at)
        hints = did_you_mean(strays[0], list(self.rows)[:MAX_SUGGESTED_FROM])
        raise TensorQLError(
            f"no tensor of the base takes the adapter's {keys}: there is no '{wanted}'",
            hints=[*hints, "rename the base's tensors before merge, and keep or skip some only after it"],
        )

    def _settle_ties(self, changes: dict[str, Change]) -> None:
        """Rewrite the changes to the embedding and the output layer, if those are one weight."""
        names = list(dict.fromkeys([*self.rows, *changes]))
        embeddings = list(filter(_EMBEDDING.fullmatch, names))
        group = [*embeddings, *filter(_OUTPUT_LAYER.fullmatch, names)]
        if not embeddings or changes.keys().isdisjoint(group):
            return
        stored = [name for name in group if name in self.rows]
        stated = next((self.settings[label] for label in self._labels(_TIED)), None)
        has_shared = any(name.split(".")[-2] == "shared" for name in embeddings)
        if not stored or (stated is False and not (has_shared and len(embeddings) > 1)):
            return
        if stated is None and len(stored) > 1:
            if len({self.draft.tensor(self.rows[name]).shape for name in stored}) < len(stored):
                self._warn(f"no config says whether {some_of(stored)} are tied, so each is merged alone")
        elif len(embeddings) > 1 or len(group) > 2:
            raise TensorQLError(f"the adapter changes some of {some_of(group, 4)}, whose ties are unknown")
        elif self._is_untied(changes, group):
            self._untie(changes, group, stated)
        elif len(group) > 1 or (stated and self.config.may_predict_tokens):
            self._share(changes, group)

    def _is_untied(self, changes: Mapping[str, Change], group: Sequence[str]) -> bool:
        """`ensure_weight_tying` misses some names. Where it took effect, both layers are saved whole."""
        own = [changes[name] for name in group if name in changes]
        n_whole = sum(bool(change.copy or change.saved) for change in own)
        stays_tied = self.config.ensure_weight_tying and n_whole == 2
        return any(change.copy for change in own) and not stays_tied

    def _untie(self, changes: dict[str, Change], group: Sequence[str], stated: PlainValue) -> None:
        """A layer of `modules_to_save` has its own copy, and the other layer keeps the weight they shared."""
        if len(group) == 1:
            if stated and self.config.may_predict_tokens:
                raise TensorQLError(
                    f"the adapter unties '{group[0]}' from an output layer that the base does not store",
                    hints=[f"add it before merge: derive 'lm_head.weight' from tensor('{group[0]}')"],
                )
            return
        saved = next(filter(None, (changes[name].saved for name in group if name in changes)), None)
        shared = saved or next(filter(None, map(self._tensor, group)))
        for name in group:
            if name in changes and name not in self.rows:
                changes[name] = replace(changes[name], copy=changes[name].copy or shared)
            elif name in changes:
                changes[name] = replace(changes[name], saved=shared)
            elif saved:
                changes[name] = Change(name, saved)
        for label in self._labels(_TIED):
            self.settings[label] = False

    def _share(self, changes: dict[str, Change], group: Sequence[str]) -> None:
        """Each stored name of the one weight takes the changes to both layers."""
        own = [changes.pop(name) for name in group if name in changes]
        updates = [update for change in own for update in change.updates]
        weight = next(name for name in group if name in self.rows)
        if self.config.ensure_weight_tying and len(updates) == 2 and group[-1].endswith("lm_head.weight"):
            del updates[1]  # PEFT saves the embedding's factors once more, transposed.
            self._warn(f"the tied '{weight}' takes its update once; merge_and_unload may add it twice")
        elif updates:
            self._warn(
                f"'{weight}' is tied, so an update changes both the embedding and the output layer, as in "
                "merge_and_unload; the merged model will not behave as the base with its adapter does"
            )
        elif unstored := [name for name in group if name not in self.rows]:
            self._warn(f"the adapter's {some_of(unstored)} is tied, and is stored as '{weight}'")
        wholes = [*(change.copy for change in own), *(change.saved for change in own)]
        shared = Change(own[0].key, next(filter(None, wholes), None), updates=updates)
        changes.update((name, shared) for name in group if name in self.rows)

    def _warn(self, message: str) -> None:
        self.draft.warnings.append(message)

    def _merged(self, name: str, change: Change, layouts: Collection[bool]) -> Tensor:
        tensor = self._start(name, change)
        for update in change.updates:
            if isinstance(tensor, Undecodable):
                break
            if not tensor.dtype.inexact or tensor.dtype.bits < 16:
                hint = "if it is quantised, dequantize it before merge"
                raise TensorQLError(f"cannot add an update to {tensor.dtype} values", hints=[hint])
            if isinstance(update, BiasShift):
                tensor = _with_shift(tensor, update)
            else:
                tensor = _with_product(tensor, update, self._is_transposed(name, tensor, update, layouts))
        return tensor

    def _start(self, name: str, change: Change) -> Tensor:
        """Return what the updates are added to. A vocabulary or a head may have another number of rows."""
        before = self._tensor(name)
        whole = change.copy or change.saved
        if whole is None or before is None or not before.dtype.numeric:
            return next(filter(None, (whole, before)))
        module = f"{name.rpartition('.')[0]}.weight"
        may_resize = change.copy or _EMBEDDING.fullmatch(module) or _OUTPUT_LAYER.fullmatch(module)
        is_resized = may_resize and whole.shape and before.shape and whole.shape[1:] == before.shape[1:]
        if whole.shape != before.shape and not is_resized:
            raise TensorQLError(f"the base has {list(before.shape)}, and the adapter {list(whole.shape)}")
        if whole.dtype.inexact and not (before.dtype.inexact and before.dtype.bits >= 16):
            return whole
        return over(lambda found: cast(found[0], before.dtype), [whole])

    def _layouts_by_shape(self, changes: Mapping[str, Change]) -> set[bool]:
        """Return whether the adapted linear layers are transposed, as far as their shapes show it."""
        layouts = set()
        for name, change in changes.items():
            weight = self._tensor(name)
            for update in change.updates:
                if weight and isinstance(update, LowRank) and not update.is_embedding:
                    layouts.add(_layout(weight, update.up.shape[0]))
        return {layout for layout in layouts if layout is not None}

    def _is_transposed(self, name: str, weight: Tensor, update: LowRank, layouts: Collection[bool]) -> bool:
        """PEFT goes by each layer's class, and saves in `fan_in_fan_out` only what the last layer needed."""
        if update.is_embedding or len(weight.shape) != 2:
            return update.is_embedding
        if _EMBEDDING.fullmatch(name) or _OUTPUT_LAYER.fullmatch(name):
            return False
        for layout in (_layout(weight, update.up.shape[0]), self._layout_of_neighbours(name)):
            if layout is not None:
                return layout
        if (not self.config.fan_in_fan_out) in layouts:
            raise TensorQLError(
                "it is square, and other layers contradict fan_in_fan_out, so it may or may not be transposed"
            )
        return self.config.fan_in_fan_out

    def _layout_of_neighbours(self, name: str) -> bool | None:
        """Some models use GPT-2's names for `Linear` layers. An oblong layer's bias tells them apart."""
        if found := _GPT2_LAYER.fullmatch(name):
            for module in (f"{found['parent']}c_attn", f"{found['parent']}c_fc"):
                weight = self._tensor(f"{module}.weight")
                bias = self._tensor(f"{module}.bias")
                if weight and bias:
                    return _layout(weight, bias.numel)
        return None


def _layout(weight: Tensor, n_outputs: int) -> bool | None:
    """Tell whether a matrix has its outputs last. A square one does not show that."""
    if len(weight.shape) != 2 or weight.shape.count(n_outputs) != 1:
        return None
    return weight.shape[1] == n_outputs


def _with_shift(bias: Tensor, update: BiasShift) -> Tensor:
    _require_shape(bias, update.shift.shape)

    def shifted(found: Sequence[Tensor]) -> Tensor:
        return cast(combined("+", bias, combined("*", found[0], update.scale)), bias.dtype)

    return over(shifted, [update.shift])


def _with_product(weight: Tensor, update: LowRank, is_transposed: bool) -> Tensor:
    rank, *inputs = update.down.shape
    shape = (update.up.shape[0], *inputs)
    _require_shape(weight, shape[::-1] if is_transposed else shape)

    def updated(factors: Sequence[Tensor]) -> Tensor:
        up = reshaped(factors[0], (shape[0], rank))
        down = reshaped(factors[1], (rank, prod(inputs)))
        product = matmul(transposed(down), transposed(up)) if is_transposed else matmul(up, down)
        delta = combined("*", reshaped(product, weight.shape), update.scale)
        if update.is_embedding:
            # PEFT rounds this update before it adds it, unlike those of other layers.
            delta = cast(delta, weight.dtype)
        return cast(combined("+", weight, delta), weight.dtype)

    return over(updated, [update.up, update.down])


def _require_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise TensorQLError(f"the base has {list(tensor.shape)}, and the adapter's update {list(shape)}")
