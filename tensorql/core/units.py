"""Read and spell sizes and counts as people write them."""

import re

from tensorql.core.errors import TensorQLError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?b)?|b)?\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Return the bytes in `size`: `512MiB` and `512M` count in 1024s, and `512MB` in 1000s."""
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise TensorQLError(f"'{size}' is not a size", hints=["write it like 512MiB or 4GB"])
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * base**power)


def format_size(nbytes: float) -> str:
    if nbytes < KIB:
        return f"{nbytes:.0f} B"
    power = min(4, (int(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
