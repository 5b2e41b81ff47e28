"""The readers of file headers share these limits, a JSON parser, and the way that errors name a file."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorql.core.blob import Blob
from tensorql.core.boxes import Shape
from tensorql.core.catalog import MAX_NDIM, MAX_TENSORS
from tensorql.core.errors import TensorQLError
from tensorql.core.secrets import without_secrets
from tensorql.core.units import MIB, format_size

MAX_HEADER_BYTES = 100_000_000
"""This bounds any description of tensors that is parsed whole. It is safetensors' own limit."""

MAX_CHUNK_BYTES = 1024 * MIB
"""This bounds a piece that has to be decompressed whole."""


class Unreadable(TensorQLError):
    """This error already names its file."""


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Name `path` in errors, and turn whatever a parser raises on bad input into one."""
    try:
        yield
    except Unreadable:
        raise
    except TensorQLError as error:
        named = f"'{without_secrets(str(path))}'" in error.message
        message = error.message if named else f"cannot read '{path}': {error.message}"
        raise Unreadable(message, error.span, error.hints) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {without_secrets(str(error))[:300]}".removesuffix(": ")
        message = f"cannot read '{path}': it is damaged or not supported ({cause})"
        raise Unreadable(message) from error


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would double the time of code that makes millions of objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def check_size(size: int, what: str, limit: int = MAX_HEADER_BYTES) -> None:
    if size > limit:
        raise TensorQLError(f"{what} takes {format_size(size)}; the limit is {format_size(limit)}")


def check_count(n_tensors: int) -> None:
    if n_tensors > MAX_TENSORS:
        raise TensorQLError(f"{n_tensors:,} tensors are more than the limit of {MAX_TENSORS:,}")


def check_rank(ndim: int) -> None:
    if ndim > MAX_NDIM:
        raise TensorQLError(f"a tensor has {ndim:,} axes; the limit is {MAX_NDIM}")


def check_present(end: int, size: int) -> None:
    if end > size:
        raise TensorQLError(f"it is truncated: it has {size:,} bytes and needs {end:,}")


def read_json(blob: Blob, what: str) -> Any:
    check_size(blob.size, what)
    return parse_json(bytes(blob.read(0, blob.size)) if blob.size else b"", what)


def checked_shape(sizes: object) -> Shape:
    """Return a shape that is safe to compute with, whatever a file said."""
    if not isinstance(sizes, list | tuple) or not all(type(n) is int and 0 <= n < 1 << 62 for n in sizes):
        raise TensorQLError("a tensor's shape is not a list of sizes")
    check_rank(len(sizes))
    return tuple(sizes)


def parse_json(text: str | bytes, what: str, last_key_wins: bool = False) -> Any:
    """Parse JSON, and refuse equal keys.

    Python's own parser would drop the first, and so perhaps a tensor.
    """

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            seen: set[str] = set()
            for key, _ in pairs:
                if key in seen:
                    raise TensorQLError(f"{what} names '{key}' twice")
                seen.add(key)
        return mapping

    try:
        return json.loads(text, object_pairs_hook=None if last_key_wins else unique)
    except (ValueError, RecursionError) as error:
        raise TensorQLError(f"{what} is not valid JSON: {error}") from error
