"""This module chooses the plain values that an export carries as metadata, and their keys."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import cached_property

from tensorql.core.catalog import Catalog
from tensorql.core.labels import unlabelled
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.secrets import REDACTED, redacted_value
from tensorql.core.units import MIB
from tensorql.formats.plain import Abridged, is_digest
from tensorql.formats.safetensors.reader import ORDER_KEY, SLICES_KEY
from tensorql.formats.zarr.reader import EXPORT_KEY

METADATA_PREFIX = "metadata."
_MAX_OTHER_BYTES = 4 * MIB  # Every reader of the export must parse its header, and a log can be far longer.
_ENTRY_BYTES = 8

_OF_THE_TENSORS = re.compile(
    rf"metadata\.(format|tensorql\..*|{SLICES_KEY}|sshs_\w+_hash|modelspec\.hash_\w+)|config\.(torch_)?dtype"
)
"""These keys describe the tensors' layout, bytes or type, and so hold only while those are unchanged."""
_OF_QUANTISATION = re.compile(r"metadata\.(.*quantiz.*|general\.file_type)")
_QUOTED = re.compile(r'"([^"\\]*)"')
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Conversion:
    """A `Conversion` says what an export does to the tensors of its source."""

    source_names: Collection[str]
    exported: Catalog
    is_changed: bool
    """`is_changed` says whether a view or `where` came between the source and the export."""

    def makes_untrue(self, name: str, value: PlainValue) -> bool:
        if self._decoded_names and _OF_QUANTISATION.fullmatch(name):
            return True
        if self.is_changed and _OF_THE_TENSORS.fullmatch(name):
            return True
        mentions = [name.removeprefix(METADATA_PREFIX)]
        if isinstance(value, str):
            mentions += [value, *_QUOTED.findall(value)]
        return name.startswith(METADATA_PREFIX) and any(map(self._is_stale, mentions))

    def _is_stale(self, text: str) -> bool:
        """Tell whether `text` names a tensor that came, went or was decoded, or a module that went in whole
        or part.
        """
        return text in self._changed_names or not self._lost_modules.isdisjoint((text, _module_of(text)))

    @cached_property
    def _decoded_names(self) -> set[str]:
        return {name for name, storage in zip(self.exported.name, self.exported.column("storage")) if storage}

    @cached_property
    def _changed_names(self) -> set[str]:
        return (set(self.source_names) ^ set(self.exported.name)) | self._decoded_names

    @cached_property
    def _lost_modules(self) -> set[str]:
        return set(map(_module_of, self.source_names)) - set(map(_module_of, self.exported.name)) - {""}


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def carried_values(values: Mapping[str, PlainValue], conversion: Conversion) -> dict[str, PlainValue]:
    """Return the values that an export can hold and that are true of it, by name and without coordinates."""
    agreed = _agreed(values)
    carried = {}
    room = _MAX_OTHER_BYTES
    for name, held in agreed.items():
        value = held.whole if isinstance(held, Abridged) else held
        if not _is_writable(name, value) or conversion.makes_untrue(name, value):
            continue
        if not name.startswith(METADATA_PREFIX):
            size = len(name) + len(str(value)) + _ENTRY_BYTES
            if size > room or METADATA_PREFIX + name in agreed:
                continue
            room -= size
        carried[name] = value
    return carried


def metadata_of(carried: Mapping[str, PlainValue]) -> dict[str, PlainValue]:
    """Return the values by key.

    What was metadata keeps its key, and the key of any other value is its name.
    """
    return {name.removeprefix(METADATA_PREFIX): value for name, value in carried.items()}


def _agreed(values: Mapping[str, PlainValue]) -> dict[str, PlainValue]:
    """Return the values on which all coordinates agree, since one file may be made from several, such as
    ranks.
    """
    by_name: dict[str, list[PlainValue]] = {}
    for label, value in values.items():
        by_name.setdefault(unlabelled(label)[0], []).append(value)
    return {name: held[0] for name, held in by_name.items() if len(set(map(repr, held))) == 1}


def _is_writable(name: str, value: PlainValue) -> bool:
    if name.removeprefix(METADATA_PREFIX) in (ORDER_KEY, EXPORT_KEY) or _SURROGATE.search(name):
        return False
    if not isinstance(value, str):
        return not isinstance(value, complex)
    holds_credential = REDACTED in value or redacted_value(name, value) != value
    return not (holds_credential or is_digest(value) or _SURROGATE.search(value))
