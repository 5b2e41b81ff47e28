"""Pair the plain values of two sources, and give each pair its role."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from tensorql.core.parts import FileDigest, PlainValue
from tensorql.core.records import dataclass
from tensorql.plain import graphs, libraries
from tensorql.plain.keys import Key, documents_of
from tensorql.plain.moves import Moves
from tensorql.plain.pairs import ABSENT, Held, Role, ValuePair, Values, is_nan, same
from tensorql.plain.roles import Roles, is_metadata


@dataclass(frozen=True)
class Source:
    """A source is one file or folder. In a series, that is one member."""

    values: Values
    kind: str | None
    """`kind` is None for a snapshot that was stored without it."""
    dequantized: bool = False


def value_pairs(ref: Source, act: Source) -> list[ValuePair]:
    """Pair every value of either side, except those that the other kind of source cannot hold."""
    of_ref, of_act = _by_content(ref.values, act.values)
    sides = _Sides(libraries.in_one_spelling(of_ref), libraries.in_one_spelling(of_act), ref.kind, act.kind)
    if ref.dequantized == act.dequantized:
        return list(sides.pairs())
    source, quantized = (act, ref) if ref.dequantized else (ref, act)
    return [_excusing_rewrites(pair, source.values, quantized.values) for pair in sides.pairs()]


def _excusing_rewrites(pair: ValuePair, source: Values, quantized: Values) -> ValuePair:
    differs = pair.role is Role.SETTING and not same(pair.ref, pair.act)
    if differs and graphs.is_rewritten(pair.name, source, quantized):
        return replace(pair, role=Role.UNDECIDED)
    return pair


def _by_content(ref: Values, act: Values) -> tuple[Values, Values]:
    """Put what a tokenizer's files say in place of their digests, unless the digests settle it."""
    of_ref, of_act = (
        {name: value for name, value in side.items() if isinstance(value, FileDigest)} for side in (ref, act)
    )
    if of_ref == of_act:
        return ref, act
    return _expanded(ref, act), _expanded(act, ref)


def _expanded(own: Values, other: Values) -> Values:
    has_no_tokenizer = not any(isinstance(value, FileDigest) for value in other.values())
    values: dict[str, PlainValue] = {}
    for name, value in own.items():
        content = _content(value)
        only_bytes_compare = name in other and not _content(other[name])
        is_template = "chat_template" in content  # It may have moved into a config.
        if not content or only_bytes_compare or (has_no_tokenizer and not is_template):
            values[name] = value
        else:
            values |= {f"{name}/{key}": item for key, item in content.items()}
    return values


def _content(value: PlainValue) -> Values:
    return value.content() if isinstance(value, FileDigest) else {}


@dataclass(frozen=True)
class _Sides:
    ref: Values
    act: Values
    ref_kind: str | None
    act_kind: str | None

    def pairs(self) -> Iterator[ValuePair]:
        paired = set(self.ref)
        for name, value in self.ref.items():
            partner = self._partner(name)
            if partner is not None:
                paired.add(partner)
                pair = self._pair(name, value, self.act[partner])
                yield pair if partner == name else replace(pair, moved_to=partner)
            elif is_nan(value) or self._could_be_in(self.act, name):
                yield self._pair(name, value, ABSENT)
        for name, value in self.act.items():
            if name not in paired and (is_nan(value) or self._could_be_in(self.ref, name)):
                yield self._pair(name, ABSENT, value)

    def _partner(self, name: str) -> str | None:
        """Return the actual's name for one of the reference's values."""
        in_place = name if name in self.act else None
        if self.ref[name] is None or same(self.ref[name], self.act.get(name, ABSENT)):
            return in_place
        key = Key.of(name)
        if key is None or "onnx" in (self.ref_kind, self.act_kind):
            return in_place
        if in_place is None:
            return self._moves.new_place(name, key)
        if self.act[name] is None and self._by_another_version:
            return self._moves.equal_elsewhere(name, key) or in_place
        return self._moves.successor(name, key) or in_place

    def _could_be_in(self, side: Values, name: str) -> bool:
        """Tell whether that side, which lacks the value, is of a kind that would hold it."""
        if None not in (self.ref_kind, self.act_kind):
            return self.ref_kind == self.act_kind
        key = Key.of(name)
        documents = self._ref_documents if side is self.ref else self._act_documents
        return key is not None and (key.folder, key.document) in documents

    def _pair(self, name: str, ref: Held, act: Held) -> ValuePair:
        if same(ref, act) or (is_metadata(name) and same(_as_data(ref), _as_data(act))):
            return ValuePair(name, ref, ref)
        return ValuePair(name, ref, act, self._role(name, ref, act))

    def _role(self, name: str, ref: Held, act: Held) -> Role:
        if is_nan(ref) or is_nan(act):
            return Role.BROKEN
        if self._roles.is_provenance(name, [value for value in (ref, act) if value is not ABSENT]):
            return Role.PROVENANCE
        if ref is ABSENT:
            assert act is not ABSENT
            counts = self._addition_counts(name, act)
        elif act is ABSENT:
            counts = self._loss_counts(name, ref)
        else:
            counts = self._change_counts(name, act)
        return Role.SETTING if counts else Role.UNDECIDED

    def _change_counts(self, name: str, value: PlainValue) -> bool:
        key = Key.of(name)
        if key is None:
            return True
        if self._tokenizer_is_rebuilt and (libraries.names_a_class(key) or self._is_rebuilt_rule(key)):
            return False
        return not (libraries.is_tokenizer_rule(key) and libraries.is_left_by_use(key, value))

    def _loss_counts(self, name: str, value: PlainValue) -> bool:
        key = Key.of(name)
        if value is None:
            return False
        if key is None:
            return not self._is_spare_tokenizer_file(name)
        if libraries.is_default(key, value):
            return False
        if self._by_another_version and libraries.is_retired(key, value):
            return False
        if (key.folder, "tokenizer_config") not in self._act_documents:
            return True
        is_rewritten = libraries.is_tokenizer_option(key) or libraries.is_retired(key, value)
        if self._tokenizer_is_rebuilt and (is_rewritten or self._is_rebuilt_rule(key)):
            return False
        return not libraries.is_left_by_use(key, value)

    def _addition_counts(self, name: str, value: PlainValue) -> bool:
        key = Key.of(name)
        if value is None:
            return False
        if key is None:
            # A folder may gain a file, such as a tokenizer, without changing what the reference stated.
            return not isinstance(value, FileDigest)
        if libraries.changes_the_loader(key) and (key.folder, key.document) not in self._ref_documents:
            return True
        if libraries.is_left_by_use(key, value) or self._is_rebuilt_rule(key):
            return False
        if copies := self._copies_in_ref(key):
            return not any(same(value, copy) for copy in copies)
        if libraries.is_default(key, value):
            return False
        if libraries.is_never_a_default(key, value) or self._was_null(name):
            return True
        is_of_tokenizer = key.document in ("tokenizer_config", "special_tokens_map")
        if self._tokenizer_is_rebuilt if is_of_tokenizer else self._by_another_version:
            return False
        return (key.folder, key.document) in self._ref_documents

    def _copies_in_ref(self, key: Key) -> list[PlainValue]:
        """Return what the reference says of the same key in other files, which the new one may override."""
        copies = self._ref_by_leaf.get((key.folder, key.leaf), [])
        return [
            value
            for other, value in copies
            if other.document != key.document and libraries.may_move(other, key) and not other.submodels
        ]

    def _was_null(self, name: str) -> bool:
        """Tell whether the reference switched off the section that the value is in."""
        sections = (name[:at] for at, letter in enumerate(name) if letter == ".")
        return any(self.ref.get(section, ABSENT) is None for section in sections)

    def _is_rebuilt_rule(self, key: Key) -> bool:
        """Rules of the same form were copied and not rebuilt, so a change in them was made on purpose."""
        return libraries.is_tokenizer_rule(key) and self._tokenizer_is_rebuilt and self._rules_change_form

    def _is_spare_tokenizer_file(self, name: str) -> bool:
        """transformers 5 keeps `tokenizer.json`, and drops the SentencePiece model that it was made from."""
        if not name.endswith(".model") or not self._tokenizer_is_rebuilt:
            return False
        return all(any("tokenizer.json" in other for other in side) for side in (self.ref, self.act))

    @cached_property
    def _roles(self) -> Roles:
        return Roles(frozenset((self.ref_kind, self.act_kind)), (self.ref, self.act))

    @cached_property
    def _moves(self) -> Moves:
        return Moves(self.ref, self.act, self._tokenizer_is_rebuilt)

    @cached_property
    def _by_another_version(self) -> bool:
        return libraries.writer_of(self.ref) != libraries.writer_of(self.act)

    @cached_property
    def _tokenizer_is_rebuilt(self) -> bool:
        is_upgraded = libraries.has_new_tokenizer(self.ref) != libraries.has_new_tokenizer(self.act)
        return is_upgraded or self._by_another_version

    @cached_property
    def _rules_change_form(self) -> bool:
        return _rule_names(self.ref) != _rule_names(self.act)

    @cached_property
    def _ref_by_leaf(self) -> dict[tuple[str, str], list[tuple[Key, PlainValue]]]:
        found: dict[tuple[str, str], list[tuple[Key, PlainValue]]] = {}
        for name, value in self.ref.items():
            if key := Key.of(name):
                found.setdefault((key.folder, key.leaf), []).append((key, value))
        return found

    @cached_property
    def _ref_documents(self) -> set[tuple[str, str]]:
        return documents_of(self.ref)

    @cached_property
    def _act_documents(self) -> set[tuple[str, str]]:
        return documents_of(self.act)


def _as_data(value: Held) -> Any:
    """The metadata of safetensors can hold a number, a flag or a structure only as text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _rule_names(values: Values) -> set[str]:
    keys = ((name, Key.of(name)) for name in values if "/rules." in name)
    return {name for name, key in keys if key and not libraries.is_left_by_use(key, values[name])}
