"""This reads numpy's .npz archives, stored or deflated."""

from __future__ import annotations

from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.formats import npy
from tensorql.formats.object_arrays import pickled_sequences
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.unread import unread_bytes
from tensorql.io.region import Region
from tensorql.io.zips import MAGIC, has_member, zip_members


def probe(candidate: Candidate) -> bool:
    if candidate.blob is None:
        return False
    archive = Region.whole(candidate.blob)
    empty = candidate.head.startswith(MAGIC[1])
    return empty or has_member(archive, candidate.head, lambda name: name.lower().endswith(".npy"))


def open_file(candidate: Candidate) -> Snapshot:
    members = zip_members(Region.whole(candidate.content), candidate.location.path, candidate.resources)
    names: list[str] = []
    tensors: list[Tensor] = []
    others = []
    for name, member in members.items():
        head = member.head(256)
        if name.startswith("__MACOSX/"):
            continue
        if not name.lower().endswith(".npy") and not head.startswith(npy.MAGIC):
            others.append(name)
        else:
            try:
                found = _tensors(name[:-4] if name.lower().endswith(".npy") else name, member, head)
            except TensorQLError as error:
                raise TensorQLError(f"in its member '{name}': {error.message}") from error
            names += found
            tensors += found.values()
    unread = {name: unread_bytes("it is not an array", members[name]) for name in others}
    snapshot = npy.snapshot_of_arrays(names, tensors).with_unread(unread)
    if others:
        return snapshot.warning(f"left out of '{candidate.location}', as not arrays: {some_of(others)}")
    return snapshot


def _tensors(name: str, member: Region, head: bytes) -> dict[str, Tensor]:
    descr, fortran, shape, data = npy.npy_parts(member, head)
    if descr.endswith("O") and len(shape) == 1 and (sequences := pickled_sequences(data)):
        return {f"{name}.{at}": sequence for at, sequence in enumerate(sequences)}
    return {name: npy.described_tensor(descr, fortran, shape, data)}


FORMAT = Format(
    "npz",
    "a zip archive of numpy arrays, compressed or not",
    probe,
    open_file,
    suffixes=(".npz",),
    cacheable=True,
)
