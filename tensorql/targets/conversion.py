"""A conversion is a Hugging Face model on one side, and a GGUF file of a known architecture on the other."""

from __future__ import annotations

from collections.abc import Mapping

from tensorql.core.parts import FileDigest, PlainValue, Tokens
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.targets.architectures import ARCHITECTURES, Architecture

ARCHITECTURE_KEY = "metadata.general.architecture"


@dataclass(frozen=True)
class Conversion:
    name: str
    """`name` is GGUF's for the architecture."""
    source: Snapshot
    gguf: Snapshot
    is_from_reference: bool
    """`is_from_reference` says that the Hugging Face model is the reference."""

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.name]

    def config(self, *keys: str) -> PlainValue:
        """Return the first of these that the config has. A language model's own section comes first."""
        names = (f"config.{section}{key}" for key in keys for section in ("text_config.", ""))
        return next(
            (value for name in names if (value := self.source.plain_values.get(name)) is not None), None
        )

    def metadata(self, key: str) -> PlainValue:
        return self.gguf.plain_values.get(self.key(key))

    def key(self, key: str) -> str:
        return f"metadata.{self.name}.{key}"

    def heads(self, of_keys: bool) -> int | None:
        """The config decides, since the file's own count may be what is wrong."""
        counts = [self.config("num_attention_heads", "n_head"), self.metadata("attention.head_count")]
        if of_keys:
            counts.insert(0, self.config("num_key_value_heads"))
            counts.insert(2, self.metadata("attention.head_count_kv"))
        return next((count for count in counts if isinstance(count, int) and count > 0), None)

    def tokens(self) -> Tokens | None:
        """Return what the tokenizer's files say of its tokens, if they are there."""
        values = self.source.plain_values
        file = values.get("tokenizer.json")
        if isinstance(file, FileDigest) and (tokens := file.tokens()):
            return tokens
        added = _added_tokens(values)
        return Tokens(max(added.values()) + 1, added) if added else None


def _added_tokens(values: Mapping[str, PlainValue]) -> dict[str, int]:
    prefix = "tokenizer_config.added_tokens_decoder."
    entries = (
        (name.removeprefix(prefix).partition("."), value)
        for name, value in values.items()
        if name.startswith(prefix)
    )
    return {
        str(value): int(number)
        for (number, _, key), value in entries
        if key == "content" and number.isdecimal()
    }


def conversion_of(ref: Snapshot, act: Snapshot) -> Conversion | None:
    """Return None unless the table has rules for both sides. A series has no one set of settings."""
    found = _sides(ref, act)
    if found is None or found.name not in ARCHITECTURES or ref.catalog.coordinates or act.catalog.coordinates:
        return None
    model_type = found.config("model_type")
    return found if model_type is None or architecture_for(model_type) else None


def unknown_architecture(ref: Snapshot, act: Snapshot) -> str | None:
    """Name the architecture of a conversion for which the table has no rules."""
    found = _sides(ref, act)
    if found is None or conversion_of(ref, act) or not (model_type := found.config("model_type")):
        return None
    return str(model_type) if found.name in ARCHITECTURES else found.name


def architecture_for(model_type: PlainValue) -> str | None:
    return next((name for name, rules in ARCHITECTURES.items() if model_type in rules.model_types), None)


def _sides(ref: Snapshot, act: Snapshot) -> Conversion | None:
    of_ref = ref.plain_values.get(ARCHITECTURE_KEY)
    of_act = act.plain_values.get(ARCHITECTURE_KEY)
    if (of_ref is None) == (of_act is None):
        return None
    return Conversion(str(of_act), ref, act, True) if of_act else Conversion(str(of_ref), act, ref, False)
