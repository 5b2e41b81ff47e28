"""What `torch.save` writes, as a zip archive or in the legacy layout. Neither torch nor its pickle runs."""

from __future__ import annotations

from dataclasses import replace

from tensorql.core.dtypes import UNKNOWN
from tensorql.core.errors import TensorQLError
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.formats.pickles import Unpickler
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.torch_pickle import Checkpoint, Found, storage_dtype
from tensorql.io.region import Region, RegionReader
from tensorql.io.zips import MAGIC, has_member, zip_members

_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_PICKLE = "data.pkl"


def probe(candidate: Candidate) -> bool:
    head = candidate.head
    if candidate.blob is None or (head.startswith(MAGIC) and b".npy" in head[30:300] and b".pkl" not in head):
        return False
    return _is_legacy(head) or has_member(Region.whole(candidate.blob), head, _is_main_pickle)


def open_file(candidate: Candidate) -> Snapshot:
    found = saved_tensors(Region.whole(candidate.content), candidate.location.path, candidate.resources)
    snapshot = Snapshot.of(
        [candidate.stem if one.name is None else one.name for one in found],
        [one.tensor for one in found],
        kind=[one.kind for one in found],
        storage=[one.storage for one in found],
    )
    return snapshot if found else snapshot.warning(f"'{candidate.location}' holds no tensors")


def saved_tensors(saved: Region, path: str, resources: Resources) -> list[Found]:
    """The tensors of one `torch.save`."""
    return _legacy(saved) if _is_legacy(saved.head(32)) else _zipped(zip_members(saved, path, resources))


def _is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def _is_main_pickle(name: str) -> bool:
    return name.partition("/")[2] == _PICKLE


def _zipped(members: dict[str, Region]) -> list[Found]:
    root = next((name.removesuffix(_PICKLE) for name in members if _is_main_pickle(name)), None)
    if root is None:
        raise TensorQLError(f"it has no {_PICKLE}")
    big_endian = f"{root}byteorder" in members and members[f"{root}byteorder"].head(3) == b"big"

    def record(name: str) -> list[Found]:
        def storage(key: str) -> Region:
            if (member := members.get(f"{root}{name}/{key}")) is None:
                raise TensorQLError(f"its storage '{key}' is missing")
            return member

        content = Unpickler(RegionReader(members[f"{root}{name}.pkl"])).load()
        return list(Checkpoint(storage, big_endian).tensors(content))

    found = record("data")
    if f"{root}constants.pkl" in members:  # TorchScript, whose frozen modules keep their weights here.
        found += [replace(one, name=f"constants.{one.name}", kind="constant") for one in record("constants")]
    return found


def _legacy(saved: Region) -> list[Found]:
    reader = RegionReader(saved)
    unpickler = Unpickler(reader)
    _magic, _version, _system, content, keys = (unpickler.load() for _ in range(5))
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
    return list(Checkpoint(storages.__getitem__, big_endian=False).tensors(content))


FORMAT = Format(
    "pytorch",
    "a torch.save checkpoint, zip or legacy, or a TorchScript archive",
    probe,
    open_file,
    suffixes=(".pt", ".pth", ".ckpt"),
    cacheable=True,
)
