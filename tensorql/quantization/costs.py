"""The name of a scheme, as the column `storage` has it, tells how coarse its codes are."""

from __future__ import annotations

import re
from dataclasses import dataclass

GGUF_GROUP = 32
"""GGUF's types have a scale for this many neighbours, or for fewer."""

_GGUF_TYPE = re.compile(r"[IT]?Q([1-8])_\w+|[MN][XV]FP(4)")
_PLAIN = ("f32", "f16", "bf16", "f64")
_FLOAT8_BITS = 5
"""Three bits of mantissa cost ordinary values about what integer codes of this many bits do."""


@dataclass(frozen=True, order=True)
class Scheme:
    """The coarser of two schemes is the greater."""

    step: float
    """`step` is the distance between two codes, as a share of their group's largest magnitude."""
    storage: str
    has_known_groups: bool


def scheme_of(storage: str | None) -> Scheme | None:
    if not storage or storage.lower() in _PLAIN:
        return None
    if gguf := _GGUF_TYPE.fullmatch(storage):
        return Scheme(2 / 2 ** int(gguf[1] or gguf[2]), storage, has_known_groups=True)
    digit = re.search("[2-8]", storage)
    bits = _FLOAT8_BITS if re.search("fp8|float8", storage) else int(digit[0]) if digit else 4
    return Scheme(2 / 2**bits, storage, has_known_groups=False)
