"""A setting that differs is named at the steps that read it, or else as an origin of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tensorql.capture.recorder import warn
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.formats.plain import PlainValues
from tensorql.plain.pairs import ABSENT, Held, same, spelled
from tensorql.runtimes.runtime import Runtime
from tensorql.targets.conversion import conversion_of, unknown_architecture
from tensorql.targets.settings import differing_settings

_READERS = {
    r"rope|rotary": r"rope|rotary|:query|:key",
    r"eps": r"norm",
    r"clamp|clip": r"clamp|:query|:key|:value",
    r"expert|topk": r"mul_mat_id|switch|expert|moe",
    r"attention|attn|window|heads": r":attention",
    r"logit": r"output",
    r"embedding_(scale|multiplier)|residual": r"scale|add|get_rows|:input",
}
"""For the words in a setting's name, this has those in the names and operators of the steps that read it."""
_OF_TEXT = re.compile(r"metadata\.tokenizer\.")
_OF_LENGTH = re.compile(r"metadata\.[^.]*\.context_length")


@dataclass(frozen=True)
class Setting:
    name: str
    text: str
    is_required: bool
    """`is_required` says that a format's rules demand the reference's value, whatever the steps show."""

    @property
    def readers(self) -> str | None:
        key = re.sub(r"^metadata\.[^.]*\.", "", self.name)
        return next((steps for names, steps in _READERS.items() if re.search(names, key)), None)

    def is_read_by(self, words: str) -> bool:
        return bool(self.readers and re.search(self.readers, words, re.IGNORECASE))


def weights_and_settings(side: Runtime) -> Snapshot | None:
    """The weights are decoded already, so how they were quantised is left out."""
    if (weights := side.weights()) is None:
        return None
    values = PlainValues()
    values.add("config", {key: value for key, value in side.settings().items() if "quantization" not in key})
    return weights.with_values(values.values)


def settings_that_differ(reference: Snapshot, port: Snapshot) -> list[Setting]:
    """Both sides are given token ids, so a tokenizer's settings play no part."""
    if name := unknown_architecture(reference, port):
        warn(
            f"GGUF's rules for '{name}' are not known, so the file's settings are judged only by their effect"
        )
    if (conversion := conversion_of(reference, port)) is None:
        return list(_of_one_name(_by_last_key(reference.plain_values), _by_last_key(port.plain_values)))
    found = []
    for pair in differing_settings(conversion):
        text = _text(pair.name.removeprefix("metadata."), pair.ref, pair.act)
        if _OF_LENGTH.match(pair.name):
            warn(text)
        elif not _OF_TEXT.match(pair.name):
            found.append(Setting(pair.name, text, True))
    return found


def _by_last_key(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Libraries keep one setting in different sections, and some have it for each kind of layer."""
    found: dict[str, list[Any]] = {}
    for name, value in values.items():
        if name.startswith("config.") and isinstance(value, int | float):
            found.setdefault(name.rpartition(".")[2], []).append(value)
    return found


def _of_one_name(ours: dict[str, list[Any]], theirs: dict[str, list[Any]]) -> Iterator[Setting]:
    for key, values in ours.items():
        if key in theirs and not any(same(value, other) for value in values for other in theirs[key]):
            yield Setting(key, _text(key, values[0], theirs[key][0]), False)


def _text(name: str, ours: Held, theirs: Held) -> str:
    def short(value: Held) -> str:
        return f"{value:.7g}" if isinstance(value, float) else spelled(value)

    if theirs is ABSENT:
        return f"the port lacks {name}, which should be {short(ours)}"
    return f"{name} is {short(theirs)}, not {short(ours)}"
