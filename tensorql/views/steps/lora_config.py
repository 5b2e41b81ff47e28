"""An adapter's `adapter_config.json` says how to scale its updates, and whether they can be merged at all."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from tensorql.core.errors import TensorQLError
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot

_FILE = "adapter_config.json"
_SECTION = "adapter_config."

_APPLIED = frozenset({
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out",
    "init_lora_weights", "modules_to_save", "task_type", "ensure_weight_tying",
})  # fmt: skip
_HARMLESS = frozenset({
    # These describe the adapter or its training.
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout",
    "runtime_config", "merge_weights",
    # The adapter's tensors show what these chose.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias",
    # These count only if another key switches them on.
    "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "megatron_core",
    "qalora_group_size",
})  # fmt: skip
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's parallel layers",
    "layer_replication": "repeated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
    "FEATURE_EXTRACTION": (),
}
"""PEFT saves these modules whole, whether or not the config lists them. Such a model predicts no tokens."""


@dataclass(frozen=True)
class _PerModule:
    """This is a number that patterns override for some modules. The first that matches wins, as in PEFT."""

    usual: float
    overrides: Mapping[re.Pattern[str], float]

    def of(self, module: str) -> float:
        matching = (number for pattern, number in self.overrides.items() if pattern.match(module))
        return next(matching, self.usual)


@dataclass(frozen=True)
class LoraConfig:
    rank: _PerModule
    alpha: _PerModule
    use_rslora: bool
    fan_in_fan_out: bool
    ensure_weight_tying: bool
    modules_to_save: tuple[str, ...]
    may_predict_tokens: bool

    def scale(self, module: str) -> float:
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves_whole(self, name: str) -> bool:
        """Tell whether a tensor lies in one of the `modules_to_save`. PEFT matches the end of a name."""
        return any(f"{module}." in name for module in self.modules_to_save)


def read_config(adapter: Snapshot) -> LoraConfig:
    settings = _settings(adapter)
    _refuse_other_methods(settings)
    _refuse_initialisation(settings.get("init_lora_weights"))
    rank = _per_module(settings, "r", "rank_pattern")
    if not all(number >= 1 for number in (rank.usual, *rank.overrides.values())):
        raise TensorQLError(f"{_FILE} has a rank below 1")
    task = str(settings.get("task_type"))
    listed = [str(module) for module in _section(settings, "modules_to_save").values()]
    return LoraConfig(
        rank=rank,
        alpha=_per_module(settings, "lora_alpha", "alpha_pattern"),
        use_rslora=_flag(settings, "use_rslora"),
        fan_in_fan_out=_flag(settings, "fan_in_fan_out"),
        ensure_weight_tying=_flag(settings, "ensure_weight_tying"),
        modules_to_save=(*listed, *_TASK_HEADS.get(task, ())),
        may_predict_tokens=task not in _TASK_HEADS,
    )


def _settings(adapter: Snapshot) -> dict[str, PlainValue]:
    for part, reason in adapter.unread.items():
        if part.startswith(_SECTION) and (part == _FILE or not part.startswith(_FILE)):
            raise TensorQLError(f"cannot read the adapter's '{part}': {reason}")
    settings = _section(adapter.plain_values, "adapter_config")
    if not settings:
        hint = "name the folder that PEFT's save_pretrained wrote, and not a file in it"
        raise TensorQLError(f"the adapter has no {_FILE}, so its scale is unknown", hints=[hint])
    return settings


def _section(settings: Mapping[str, PlainValue], key: str) -> dict[str, PlainValue]:
    start = f"{key}."
    return {name.removeprefix(start): value for name, value in settings.items() if name.startswith(start)}


def _refuse_other_methods(settings: Mapping[str, PlainValue]) -> None:
    """A key that is switched off is safe even if it is unknown, since PEFT writes every key that it has."""
    if (method := settings.get("peft_type")) != "LORA":
        raise TensorQLError(f"merge applies only LoRA, and the adapter's peft_type is {method or 'absent'}")
    for name, value in settings.items():
        key = name.partition(".")[0]
        is_off = name == key and (value is None or value is False)
        if is_off or key in _APPLIED or key in _HARMLESS:
            continue
        if key in _VARIANTS:
            raise TensorQLError(f"merge cannot apply {_VARIANTS[key]}, and {_FILE} sets {key}")
        hint = "if it does not, remove it from a copy of the adapter"
        raise TensorQLError(
            f"{_FILE} sets the unknown key '{key}', which may change the result", hints=[hint]
        )


def _refuse_initialisation(method: PlainValue) -> None:
    if not isinstance(method, str) or method.lower() in _KEEP_THE_BASE:
        return
    if not method.lower().startswith(_CHANGE_THE_BASE):
        raise TensorQLError(
            f"init_lora_weights is '{method}', which is unknown and may have changed the base"
        )
    raise TensorQLError(
        f"init_lora_weights is '{method}', which changed the base's weights before training",
        hints=[f"if this base is the changed one, set init_lora_weights to true in a copy of {_FILE}"],
    )


def _per_module(settings: Mapping[str, PlainValue], key: str, patterns_key: str) -> _PerModule:
    if settings.get(patterns_key) is not None:
        raise TensorQLError(f"{patterns_key} in {_FILE} must map patterns to numbers")
    overrides = {}
    for pattern, number in _section(settings, patterns_key).items():
        try:
            compiled = re.compile(rf"(.*\.)?({pattern})$")
        except re.error as error:
            raise TensorQLError(
                f"'{pattern}' in {patterns_key} is no regular expression: {error.msg}"
            ) from None
        overrides[compiled] = _number(number, f"'{pattern}' of {patterns_key}")
    return _PerModule(_number(settings.get(key), key), overrides)


def _number(value: PlainValue, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise TensorQLError(f"{what} in {_FILE} must be a number")
    return value


def _flag(settings: Mapping[str, PlainValue], key: str) -> bool:
    value = settings.get(key)
    if value not in (True, False, None):
        raise TensorQLError(f"{key} in {_FILE} must be true or false")
    return bool(value)
