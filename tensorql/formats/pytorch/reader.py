"""`torch.save` writes a zip archive or a legacy layout.

Both are read here without running torch or pickle.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tensorql.core.dtypes import UNKNOWN
from tensorql.core.errors import TensorQLError
from tensorql.core.parts import UnreadPart
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.formats.nested import dotted
from tensorql.formats.plain import PlainValues, digest_of
from tensorql.formats.pytorch.pickle_values import plain_children
from tensorql.formats.pytorch.pickles import Unpickler
from tensorql.formats.pytorch.sequences import with_listed_sequences
from tensorql.formats.pytorch.tensors import Checkpoint, Found, storage_dtype
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.unread import unread_bytes
from tensorql.io.limits import MAX_HEADER_BYTES
from tensorql.io.region import Region, RegionReader
from tensorql.io.zips import MAGIC, has_member, zip_members

# The magic number as a pickle of protocol 2 or later, and of protocol 1.
_LEGACY_START = re.compile(
    rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L119547037146038801333356L\n", re.DOTALL
)
_CLASS_NUMBER = re.compile(rb"___torch_mangle_[0-9]+\.")
_PICKLE = "data.pkl"
_BOOKKEEPING = re.compile(
    r"byteorder|version|\.format_version|\.storage_alignment|\.data/(serialization_id|version)"
)

Record = tuple[str | None, Any, list[Found]]
"""A `Record` holds a pickle's name, its content and its tensors."""


@dataclass
class Saved:
    """`Saved` is one `torch.save`, parsed."""

    records: list[Record]
    unread: dict[str, str]
    path: str
    resources: Resources

    def snapshot(self, name: str | None, stem: str, nested: bool = False) -> Snapshot:
        """Return all that it holds, with `name` in front. What has no name at all is called `stem`."""
        plain = PlainValues(unread={str(dotted(name, part)): why for part, why in self.unread.items()})
        rows = []
        for record, content, found in self.records:
            prefix = dotted(name, record)
            plain.add(prefix, content, plain_children)
            rows += [(dotted(prefix, one.name), one, "constant" if record else one.kind) for one in found]
        snapshot = Snapshot.of(
            [stem if own is None else own for own, _, _ in rows],
            [one.tensor for _, one, _ in rows],
            kind=[kind for _, _, kind in rows],
            storage=[one.storage for _, one, _ in rows],
        )
        inner = [] if nested else list(self._saved_within(plain))
        snapshot = plain.onto(snapshot)
        return Snapshot.concat([snapshot, *inner]) if inner else snapshot

    def unwrapped(self) -> Saved:
        """Take away the list around its content, if that has one item."""
        match self.records:
            case [(None, [content], found)]:
                inside = [replace(one, name=str(one.name).partition(".")[2] or None) for one in found]
                return replace(self, records=[(None, content, inside)])
        return self

    def _saved_within(self, plain: PlainValues) -> Iterator[Snapshot]:
        """Yield the bytes that are a `torch.save` themselves, as Transformer Engine's `_extra_state` is."""
        allowance = MAX_HEADER_BYTES
        for name, data in plain.opaque.items():
            if is_saved(data) and (allowance := allowance - len(data)) > 0:
                with suppress(TensorQLError):  # They stay unread.
                    yield parse(Region.holding(data), self.path, self.resources).snapshot(
                        name, name, nested=True
                    )
                    del plain.unread[name]


def probe(candidate: Candidate) -> bool:
    head = candidate.head
    if candidate.blob is None or (head.startswith(MAGIC) and b".npy" in head[30:300] and b".pkl" not in head):
        return False
    return _is_legacy(head) or has_member(Region.whole(candidate.blob), head, _is_main_pickle)


def open_file(candidate: Candidate) -> Snapshot:
    saved = parse(Region.whole(candidate.content), candidate.location.path, candidate.resources)
    snapshot = saved.snapshot(None, candidate.stem)
    return snapshot if len(snapshot.catalog) else snapshot.warning(f"'{candidate.location}' holds no tensors")


def parse(saved: Region, path: str, resources: Resources) -> Saved:
    parts = _legacy(saved) if _is_legacy(saved.head(32)) else _zipped(zip_members(saved, path, resources))
    return Saved(*parts, path, resources)


def is_saved(head: bytes) -> bool:
    return head.startswith(MAGIC[0]) or _is_legacy(head)


def saved_tensors(saved: Region, path: str, resources: Resources) -> list[Found]:
    return [one for _, _, found in parse(saved, path, resources).records for one in found]


def _is_legacy(head: bytes) -> bool:
    return _LEGACY_START.match(head) is not None


def _is_main_pickle(name: str) -> bool:
    return name.partition("/")[2] == _PICKLE


def _zipped(members: dict[str, Region]) -> tuple[list[Record], dict[str, str]]:
    root = next((name.removesuffix(_PICKLE) for name in members if _is_main_pickle(name)), None)
    if root is None:
        raise TensorQLError(f"it has no {_PICKLE}")
    big_endian = f"{root}byteorder" in members and members[f"{root}byteorder"].head(3) == b"big"

    used: set[str] = set()

    def record(name: str) -> tuple[Any, list[Found]]:
        def storage(key: str) -> Region:
            if (member := members.get(f"{root}{name}/{key}")) is None:
                raise TensorQLError(f"its storage '{key}' is missing")
            return member

        unpickler = Unpickler(RegionReader(members[f"{root}{name}.pkl"]))
        content = with_listed_sequences(unpickler.load())
        keys = (one[2] for one in unpickler.persistent_ids if isinstance(one, tuple) and len(one) > 2)
        used.update([f"{name}.pkl"], (f"{name}/{key}" for key in keys if isinstance(key, str | int)))
        return content, Checkpoint(storage, big_endian).tensors(content)

    records: list[Record] = [(None, *record("data"))]
    unread: dict[str, str] = {}
    if f"{root}constants.pkl" in members:  # TorchScript, whose frozen modules keep their weights here.
        records.append(("constants", *record("constants")))
    code = []
    for path, member in members.items():
        name = path.removeprefix(root)
        if name.startswith("code/"):
            # The other files only tell where the source files lay.
            if name.endswith(".py"):
                code.append(member)
        elif name not in used and not _BOOKKEEPING.fullmatch(name) and not path.startswith("__MACOSX/"):
            unread[name] = unread_bytes("it is in the archive, but no part of what was saved", member)
    if code:
        reason = "it is TorchScript code, which is compared only as a whole"
        unread["code"] = UnreadPart(reason, partial(_digest_of_code, code))
    return records, unread


def _digest_of_code(files: list[Region]) -> str:
    """Digest the code without TorchScript's numbers for classes, which differ between saves."""
    texts = sorted(_CLASS_NUMBER.sub(b"", file.read("its code")) for file in files)
    return digest_of(Region.holding(b"".join(texts)))


def _legacy(saved: Region) -> tuple[list[Record], dict[str, str]]:
    reader = RegionReader(saved)
    unpickler = Unpickler(reader)
    _magic, _version, _system, content, keys = (unpickler.load() for _ in range(5))
    content = with_listed_sequences(content)
    dtypes = {
        identifier[2]: storage_dtype(identifier[1])
        for identifier in unpickler.persistent_ids
        if identifier[0] == "storage" and isinstance(identifier[2], str | int)
    }
    storages = {}
    for key in keys:
        if not isinstance(key, str | int) or dtypes.get(key, UNKNOWN) is UNKNOWN:
            raise TensorQLError("one of its storages is of an unknown type, so the others cannot be found")
        size = reader.unsigned(8) * dtypes[key].itemsize
        storages[str(key)] = saved.part(reader.position, size)
        reader.skip(size)
    rest: dict[str, str] = {}
    if reader.position < saved.size:
        tail = saved.part(reader.position, saved.size - reader.position)
        rest[f"byte {reader.position} on"] = unread_bytes("it follows the checkpoint", tail)
    return [(None, content, Checkpoint(storages.__getitem__, big_endian=False).tensors(content))], rest


FORMAT = Format(
    "pytorch",
    "a torch.save checkpoint, zip or legacy, or a TorchScript archive",
    probe,
    open_file,
    suffixes=(".pt", ".pth", ".ckpt"),
    cacheable=True,
)
