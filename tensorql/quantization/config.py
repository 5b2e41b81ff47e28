"""Find the quantisation settings among a snapshot's plain values."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Any, TypeVar

from tensorql.core.errors import TensorQLError
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.quantization.scaled import UnknownLayout

T = TypeVar("T")

# Each library keeps its settings in a place of its own, which implies the method if they do not name it.
_PLACES = {
    "config.quantization": "mlx",
    "config.quantization_config": None,
    "config.text_config.quantization_config": None,
    "config.compression_config": "compressed-tensors",
    "quantize_config": "gptq",
    "quant_config": "awq",
    "hf_quant_config.quantization": "modelopt",
}
_IN_FOLDER = re.compile(rf"((?:[^.]+\.)*?)(?:{'|'.join(map(re.escape, _PLACES))})\.")
_ONNX_NOTE = re.compile(r"((?:[^.]+\.)*?)quantization\.(.+)\.(\w+)", re.DOTALL)
CONFIG_FILES = ("config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json")
NO_CONFIG = "its layout is in the model's config.json; open the folder that holds both"
_KINDS = {int: "a whole number", str: "text", bool: "true or false"}


@dataclass(frozen=True)
class QuantizationConfig:
    """Keys are dotted paths, and the items of a list are numbered."""

    place: str
    values: Mapping[str, PlainValue]
    method: str | None = None
    disputed: frozenset[str] = frozenset()
    """`disputed` names the settings to which two files give different values."""
    _remembered: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """What is the same for every layer is worked out once, as a model may have 100,000 of them."""
        if key not in self._remembered:
            self._remembered[key] = make()
        found: T = self._remembered[key]
        return found

    @cached_property
    def _by_head(self) -> dict[str, dict[str, PlainValue]]:
        grouped: dict[str, dict[str, PlainValue]] = {}
        for key, value in self.values.items():
            grouped.setdefault(key.partition(".")[0], {})[key] = value
        return grouped

    def at(self, head: str) -> Mapping[str, PlainValue]:
        """Return the values whose paths have this first part."""
        return self._by_head.get(head, {})

    def under(self, key: str) -> QuantizationConfig:
        section = self
        for head in key.split("."):
            section = section._section(head)
        return section

    def _section(self, head: str) -> QuantizationConfig:
        def make() -> QuantizationConfig:
            inner = {key[len(head) + 1 :]: value for key, value in self.at(head).items() if key != head}
            return QuantizationConfig(self._path(head), inner, self.method)

        return self.remembered(("under", head), make)

    def without(self, heads: frozenset[str]) -> QuantizationConfig:
        def make() -> QuantizationConfig:
            kept = {key: value for key, value in self.values.items() if key.partition(".")[0] not in heads}
            return replace(self, values=kept)

        return self.remembered(("without", heads), make)

    def updated(self, overrides: QuantizationConfig) -> QuantizationConfig:
        return replace(self, values={**self.values, **overrides.values})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None or bool(self.under(key).values)

    def keys(self) -> list[str]:
        """Return the first part of each path."""
        return list(self._by_head)

    def items(self, key: str, kind: type[T]) -> list[T]:
        """Return a list, which is empty if it is absent."""
        if (value := self.values.get(key)) is not None:
            raise TensorQLError(f"{self._path(key)} is {value!r}, but must be a list")
        inner = self.under(key)
        return [inner.required(kind, number) for number in inner.keys()]  # noqa: SIM118

    def get(self, kind: type[T], *spellings: str) -> T | None:
        for key in spellings:
            value: Any = self.values.get(key)
            if type(value) is kind:
                return value
            if value is not None:
                raise TensorQLError(f"{self._path(key)} is {value!r}, but must be {_KINDS[kind]}")
        return None

    def required(self, kind: type[T], *spellings: str) -> T:
        if (value := self.get(kind, *spellings)) is not None:
            return value
        if not self.place:
            raise UnknownLayout(NO_CONFIG)
        raise TensorQLError(f"{self._path(spellings[0])} is absent")

    def size(self, *spellings: str) -> int:
        if (value := self.required(int, *spellings)) < 1:
            raise TensorQLError(f"{self._path(spellings[0])} is {value}, but must be positive")
        return value

    def size_or(self, key: str, default: int) -> int:
        return self.size(key) if self.has(key) else default

    def _path(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key


def configs_by_folder(plain_values: Mapping[str, PlainValue]) -> dict[str, QuantizationConfig]:
    """Each key is what a subfolder puts before the names of its tensors.

    The deepest is first, and "" is last.
    """
    folders = {found[1] for name in plain_values if (found := _IN_FOLDER.match(name))}
    everything = QuantizationConfig("", plain_values)
    return {
        folder: _config_in(everything, folder) for folder in sorted({"", *folders}, key=len, reverse=True)
    }


def places_like(place: str) -> list[str]:
    """Return every place in the same folder where a library may keep a copy of these settings."""
    found = _IN_FOLDER.match(f"{place}.")
    return [found[1] + other for other in _PLACES] if found else [place]


def onnx_nodes(plain_values: Mapping[str, PlainValue]) -> dict[str, tuple[str, QuantizationConfig]]:
    """For each tensor of codes in an ONNX model, return its folder and what the reader noted of its node."""
    noted: dict[tuple[str, str], dict[str, PlainValue]] = {}
    for name, value in plain_values.items():
        if found := _ONNX_NOTE.fullmatch(name):
            noted.setdefault((found[1], found[2]), {})[found[3]] = value
    return {
        folder + name: (folder, QuantizationConfig(f"{folder}quantization.{name}", values, "onnx"))
        for (folder, name), values in noted.items()
        if isinstance(values.get("scale"), str)
    }


def _config_in(everything: QuantizationConfig, folder: str) -> QuantizationConfig:
    """Some libraries write their settings twice, and loaders differ in which copy they read."""
    copies = []
    for place, implied in _PLACES.items():
        if (found := everything.under(folder + place)).values:
            method = found.values.get("quant_method") or implied or _unnamed_method(found)
            copies.append(replace(found, method=str(method).lower()))
    if not copies:
        return QuantizationConfig("", {})
    config, *others = copies
    for other in others:
        if other.method == config.method:
            config = _merged(config, other)
    return config


def _merged(config: QuantizationConfig, other: QuantizationConfig) -> QuantizationConfig:
    values = dict(config.values)
    disputed = set(config.disputed)
    for head in filter(other.has, other.keys()):
        if not config.has(head):
            values.update(other.at(head))
        elif _in_lower_case(config.at(head)) != _in_lower_case(other.at(head)):
            disputed.add(head)
    return replace(config, values=values, disputed=frozenset(disputed))


def _in_lower_case(values: Mapping[str, PlainValue]) -> dict[str, str]:
    return {key: str(value).lower() for key, value in values.items() if value is not None}


def _unnamed_method(config: QuantizationConfig) -> str:
    if config.has("load_in_8bit") or config.has("load_in_4bit"):
        return "bitsandbytes"
    return "modelopt" if config.has("quant_algo") else "unnamed"


def matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise TensorQLError(f"its config has the pattern {pattern!r}, which is damaged: {error}") from None
