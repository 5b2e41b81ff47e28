"""This reads what a tokenizer's files say, in a form that does not depend on how they were written."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorql.core.errors import TensorQLError
from tensorql.core.parts import FileDigest, PlainValue, Tokens
from tensorql.core.units import counted
from tensorql.formats.plain import PlainValues, digest_of
from tensorql.io.region import Region

Content = dict[str, Any]


def tokenizer_file(name: str, file: Region) -> FileDigest | None:
    """Return the digest of a tokenizer's file, or None if no such file has this name."""
    for pattern, parse in _PARSERS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return FileDigest(digest_of(file), partial(_content, parse, file), partial(_tokens, file))
    return None


def _content(parse: Callable[[str], Content], file: Region) -> Mapping[str, PlainValue]:
    """A file that cannot be understood has no content, and is then compared by its bytes."""
    found = PlainValues()
    try:
        found.add(None, parse(io.TextIOWrapper(file.stream(), "utf-8-sig").read()))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, TensorQLError):
        return {}
    return found.values


def _tokens(file: Region) -> Tokens | None:
    """Only a sound `tokenizer.json` has them."""
    try:
        rules = json.load(io.TextIOWrapper(file.stream(), "utf-8-sig"))
        added = {token["content"]: token["id"] for token in rules.get("added_tokens", ())}
        return Tokens(max([len(rules["model"]["vocab"]), *(number + 1 for number in added.values())]), added)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _whole_tokenizer(text: str) -> Content:
    """Read a `tokenizer.json`. Besides the words, it holds the rules that prepare and split a text."""
    rules = json.loads(text)
    model = rules["model"]
    words = model.pop("vocab")
    content: Content = {}
    if isinstance(words, list):  # A unigram model lists each word with its score.
        content["scores"] = _summary(np.array([score for _, score in words], np.float32).tolist(), "score")
        words = _numbered(word for word, _ in words)
    content |= _vocabulary(words)
    if merges := model.pop("merges", None):
        content |= _merges(merge if isinstance(merge, str) else " ".join(merge) for merge in merges)
    added = sorted(rules.pop("added_tokens", ()), key=lambda token: token["id"])
    beyond = {token["content"]: token["id"] for token in added if words.get(token["content"]) != token["id"]}
    content |= _added_tokens(beyond)
    rules["added_tokens"] = _summary(added, "token")
    return content | {"rules": rules}


def _vocabulary(ids: Mapping[str, int]) -> Content:
    return {"vocabulary": _summary(sorted(ids.items()), "token")}


def _added_tokens(ids: Mapping[str, int]) -> Content:
    return {"added_vocabulary": _summary(sorted(ids.items()), "token") if ids else None}


def _merges(pairs: Iterable[str]) -> Content:
    return {"merges": _summary(list(pairs), "merge")}


def _numbered(words: Iterable[str]) -> dict[str, int]:
    return {word: number for number, word in enumerate(words)}


def _lines(text: str) -> list[str]:
    """Split at line ends only. `str.splitlines` would also split at characters that can be tokens."""
    return text.removesuffix("\n").split("\n")


def _merge_lines(text: str) -> list[str]:
    return [line for line in _lines(text) if line and not line.startswith("#version")]


def _summary(items: Sequence[Any], noun: str) -> str:
    digest = xxh3_128_hexdigest(json.dumps(items, sort_keys=True).encode())
    return f"{counted(len(items), noun)}, xxh3 {digest}"


_PARSERS: dict[str, Callable[[str], Content]] = {
    r"tokenizer\.json": _whole_tokenizer,
    r"vocab\.json": lambda text: _vocabulary(json.loads(text)),
    r"vocab\.txt": lambda text: _vocabulary(_numbered(_lines(text))),
    r"added_tokens\.json": lambda text: _added_tokens(json.loads(text)),
    r"merges\.txt": lambda text: _merges(_merge_lines(text)),
    r"normalizer\.json": lambda text: {"spellings": _summary(sorted(json.loads(text).items()), "word")},
    r"chat_template\.jinja": lambda text: {"chat_template": text},
    r"chat_template\.json": lambda text: {"chat_template": json.loads(text)["chat_template"]},
}
