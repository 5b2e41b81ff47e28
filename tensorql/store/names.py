"""A name record points a name at a snapshot. Writing one is the commit that makes a snapshot visible."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict

from xxhash import xxh3_128_hexdigest

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.store.folder import Folder
from tensorql.store.layout import ID, METADATA, NAMES, attributes_of, group_metadata

MAX_NAME_BYTES = 120


class DamagedError(TensorQLError):
    """A snapshot's files are not as they were written."""


def damaged(name: str, reason: str) -> DamagedError:
    hint = "ingest it again with 'replace', or drop it"
    return DamagedError(f"snapshot '{name}' is damaged: {reason}", hints=[hint])


@dataclass(frozen=True)
class NameRecord:
    name: str
    id: str
    manifest: str
    """`manifest` is the digest of the snapshot group's metadata file."""
    tensors: int
    nbytes: int
    codec: str | None
    created: str
    source: str | None

    def encoded(self) -> bytes:
        members = asdict(self)
        return group_metadata({**members, "checksum": _checksum(members)})


def is_name(name: str) -> bool:
    return name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES


def check_name(name: object) -> None:
    if not isinstance(name, str) or not is_name(name):
        raise TensorQLError(
            f"{name!r:.200} cannot name a snapshot",
            hints=[f"a name is printable text of 1 to {MAX_NAME_BYTES} bytes"],
        )


def name_group(name: str) -> str:
    return f"{NAMES}/{name.encode().hex()}"


def record_key(name: str) -> str:
    return f"{name_group(name)}/{METADATA}"


def name_of(entry: str) -> str | None:
    """Return the name that an entry of the names group stands for, if it stands for one."""
    with suppress(ValueError):
        name = bytes.fromhex(entry).decode()
        if is_name(name) and name.encode().hex() == entry:
            return name
    return None


def list_names(folder: Folder) -> list[str]:
    paths = (key.split("/") for key in folder.files(NAMES))
    names = (name_of(parts[1]) for parts in paths if parts[2:] == [METADATA])
    return sorted(name for name in names if name is not None)


def read_record(folder: Folder, name: str) -> NameRecord | None:
    data = folder.read(record_key(name)) if is_name(name) else None
    if data is None:
        return None
    members = attributes_of(data)
    if members.pop("checksum", None) == _checksum(members):
        with suppress(KeyError, TypeError):
            record = NameRecord(*(members[key] for key in NameRecord.__dataclass_fields__))
            if record.name == name and ID.fullmatch(record.id):
                return record
    raise damaged(name, f"its name record '{folder.at(record_key(name))}' was altered")


def id_of(folder: Folder, name: str) -> str | None:
    """Return the snapshot that a name points to, or None if there is no record that can be trusted."""
    try:
        record = read_record(folder, name)
    except DamagedError:
        return None
    return record.id if record else None


def _checksum(members: dict[str, object]) -> str:
    return xxh3_128_hexdigest(json.dumps(members, sort_keys=True, separators=(",", ":")).encode())
