"""Take a plain value's name apart."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property

from tensorql.core.records import dataclass

_IN_DOCUMENT = re.compile(
    r"(?P<folder>(?:[^.]+\.)*?)"
    r"(?:(?P<config>[^.]*config[^.]*|model_index|modules|params|special_tokens_map)\.|(?P<file>[^./]+\.\w+)/)"
    r"(?P<path>.+)",
    re.DOTALL,
)
_LAST_WORD = re.compile(r"(?:.*\.)?(?P<word>(?![0-9]+(?:\.|$))[^.]+)(?P<positions>(?:\.[0-9]+)*)", re.DOTALL)


@dataclass(frozen=True)
class Key:
    """For `unet.config.text_config.sizes.0`, the fields are `unet.`, `config` and `text_config.sizes.0`."""

    folder: str
    document: str
    """`document` is the stem of a config, or the name of a file that was read for its content."""
    path: str

    @staticmethod
    def of(name: str) -> Key | None:
        """Return None for a value that is in no config, such as a checkpoint's epoch."""
        found = _IN_DOCUMENT.fullmatch(name)
        return Key(found["folder"], found["config"] or found["file"], found["path"]) if found else None

    @cached_property
    def word(self) -> str:
        return last_word(self.path)

    @cached_property
    def leaf(self) -> str:
        """Return the last word with the list positions after it, as in `sizes.0`."""
        found = _LAST_WORD.fullmatch(self.path)
        return found["word"] + found["positions"] if found else self.path

    @cached_property
    def sections(self) -> frozenset[str]:
        """Return the objects that it lies in. transformers has two names for the rotary settings."""
        path = self.path.removesuffix(self.leaf).replace("rope_scaling.", "rope_parameters.")
        return frozenset(path.split(".")[:-1])

    @cached_property
    def submodels(self) -> tuple[str, ...]:
        """Return the nested configs that it lies in, such as `text_config`."""
        return tuple(part for part in self.path.split(".")[:-1] if part.endswith("config"))


def documents_of(names: Iterable[str]) -> set[tuple[str, str]]:
    """Return the folder and the document of each value that is in one."""
    return {(key.folder, key.document) for key in map(Key.of, names) if key}


def last_word(name: str) -> str:
    """Return the last part of a name that is not a position in a list."""
    found = _LAST_WORD.fullmatch(name)
    return found["word"] if found else name
