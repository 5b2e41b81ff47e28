"""Tell provenance from settings. Whatever is not known to be provenance is a setting."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property

from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.secrets import REDACTED
from tensorql.plain.keys import Key, last_word
from tensorql.plain.pairs import Values


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE | re.DOTALL)


_DOCUMENT = _any_of(
    r".*\.(md|rst|html?|pdf|png|jpe?g|gif|svg|webp|mp4|log|out|err|cff|ipynb)",
    r"(.*[./])?(readme|licen[sc]e|notice|use_policy|copying|authors|changelog)[^/.]*(\.txt)?",
    r"(.*/)?([^/]*[._-])?(logs?|notes?|results?)([._-][^/]*)?\.(txt|jsonl?|csv)",
    r"(.*/)?(events\.out\.tfevents\..*|(logs?|wandb)/.*)",
)
"""These files are for people: cards, licences, pictures and logs."""

_SECTION = _any_of(
    r"(.*\.)?(__version__|log_history|logs?)\..*",
    r"(.*\.)?metadata\.(general\.(?!architecture$|type$|sampling\.)|quantize\.).*",
    r"(.*\.)?metadata\.format",
)
"""Below these names everything is provenance. The keys under `general` are a GGUF file's card."""

_WORD = _any_of(
    r"_*(.*[_-])?(timestamp|comment|description|author|licen[sc]e|host_?name)_*",
    r"_*(.*[_-])?(created|saved|modified|updated|converted|exported)(_(at|on|by))?",
    r"_*(notes?|date|producer|(git_)?commit(_hash)?|run_(name|id))",
)
_PATH_WORD = _any_of(r"_*(.*_)?(path|dir|folder|file|filename|url|checkpoint)")
_PART_OF_MODEL = _any_of(r"(.*\.)?modules\.[0-9]+\.path")
"""sentence-transformers finds each of a model's modules by a path within its folder."""
_VERSION_WORD = _any_of(r"_*(.*[_-])?version_*")
_DOTTED_VERSION = re.compile(r"v?[0-9]+\.[0-9]+.*")

_CONFIG_WORD = _any_of(
    r"(torch_)?dtype|use_cache",
    r"_from_model_config|_attn_implementation_autoset|is_local|local_files_only|backend",
)
"""These keys say how a model was held and loaded when it was saved."""
_RUN_WORD = _any_of(r"_*(.*_)?(time|runtime|elapsed|seconds|duration|per_second|flos)|version|pid")
"""A run notes these of itself. In a config such words are settings, as `max_time` is."""

_OPTIONS = _any_of(
    r"(.*\.)?([^.]*args|hparams|hyper_parameters|cfg|param_groups)\..*",
    r"(.*\.)?(arch|classes|labels|vocab)(\..*)?",
)
"""Here a checkpoint keeps the options that it was trained with, and what its outputs stand for."""
_DATA = _any_of(r"-?[0-9.]+(e[-+]?[0-9]+)?|true|false|[\[{].*[\]}]")
"""Numbers, flags and JSON are written as text, since safetensors' metadata can hold nothing else."""
_METADATA = _any_of(r"(.*\.)?metadata\..*")


def is_document(name: str) -> bool:
    return _DOCUMENT.fullmatch(name) is not None


def is_metadata(name: str) -> bool:
    return _METADATA.fullmatch(name) is not None


def is_version(name: str, value: PlainValue) -> bool:
    """Tell whether it is the version of a library. That of a layout, such as AWQ's `gemm`, is a setting."""
    if not isinstance(value, str) or not _DOTTED_VERSION.fullmatch(value):
        return False
    return bool(_VERSION_WORD.fullmatch(last_word(name))) or "__version__." in name


@dataclass(frozen=True)
class Roles:
    """`Roles` judges the values of two sources."""

    kinds: frozenset[str | None]
    sides: tuple[Values, ...]

    def is_provenance(self, name: str, held: Iterable[PlainValue]) -> bool:
        """`held` is the value on each side that has it."""
        if self._is_computed(name):
            return False
        if is_document(name) or _SECTION.fullmatch(name) or _WORD.fullmatch(last_word(name)):
            return True
        in_config = Key.of(name) is not None
        if (_CONFIG_WORD if in_config else _RUN_WORD).fullmatch(last_word(name)):
            return True
        stated = [value for value in held if value is not None]
        return bool(stated) and all(self._is_provenance_text(name, value, in_config) for value in stated)

    def _is_computed(self, name: str) -> bool:
        """Tell whether it is an output of a live run, or a part of a graph."""
        if self.kinds <= {"live", None} and "live" in self.kinds:
            return True
        return "onnx" in self.kinds and not is_metadata(name)

    def _is_provenance_text(self, name: str, value: PlainValue, in_config: bool) -> bool:
        if not isinstance(value, str):
            return False
        if value == REDACTED or is_version(name, value):
            return True
        if _PATH_WORD.fullmatch(last_word(name)):
            return not _PART_OF_MODEL.fullmatch(name)
        if in_config or _OPTIONS.fullmatch(name) or _DATA.fullmatch(value):
            return False
        if is_metadata(name):
            return not self._is_gguf
        # Any other text is free in a checkpoint. In a folder it may be a file's digest or a graph's operator.
        return "folder" not in self.kinds

    @cached_property
    def _is_gguf(self) -> bool:
        return any(name.endswith("metadata.general.architecture") for side in self.sides for name in side)
