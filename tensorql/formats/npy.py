"""This reads numpy's .npy files."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod

from tensorql.core.boxes import Shape, c_strides
from tensorql.core.dtypes import DTYPES, UNKNOWN, DType, dtype_named
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.core.units import KIB
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import check_present, check_size, checked_shape
from tensorql.io.region import Region

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 64 * KIB

TYPES = {
    **{dtype.storage.str[1:]: dtype for dtype in DTYPES if dtype.storage.name == dtype.name},
    # What numpy writes for the types of ml_dtypes: only one can be told from the others.
    "f1": dtype_named("float8_e5m2"),
    "V1": dtype_named("void8"),
    "V2": dtype_named("void16"),
}
"""These are the dtypes by numpy's codes, without the byte order."""

_PYTHON_2_LONG = re.compile(r"(?<=[0-9])L\b")


def npy_tensor(region: Region, head: bytes | None = None) -> Tensor:
    """Return the array in a region that holds a whole .npy file, of which `head` is the start."""
    return described_tensor(*npy_parts(region, head))


def npy_parts(region: Region, head: bytes | None = None) -> tuple[str, bool, Shape, Region]:
    """Return a .npy file's type, whether it is in Fortran order, its shape and its values."""
    head = region.head(256) if head is None else head
    if not head.startswith(MAGIC):
        raise TensorQLError("it is not a .npy file")
    check_present(12, region.size)
    if head[6] not in (1, 2, 3):
        raise TensorQLError(f"it is a .npy file of version {head[6]}, which is not supported")
    start = 10 if head[6] == 1 else 12
    end = start + int.from_bytes(head[8:start], "little")
    check_size(end, "its header", MAX_HEADER_BYTES)
    check_present(end, region.size)
    descr, fortran, shape = _parse_header((head if end <= len(head) else region.head(end))[start:end])
    return descr, fortran, shape, region.part(end, region.size - end)


def described_tensor(descr: str, fortran: bool, shape: Shape, data: Region) -> Tensor:
    """Return the values in `data`, of a type that numpy spells as `descr`."""
    dtype: DType | None = TYPES.get(descr.lstrip("<>|="))
    if dtype is None:
        reason = "holds pickled objects" if descr.endswith("O") else f"has the unsupported type {descr[:60]}"
        return Undecodable(UNKNOWN, shape, f"it {reason}")
    if (needed := prod(shape) * dtype.itemsize) != data.size:
        state = "it is truncated" if needed > data.size else "it has bytes after its values"
        raise TensorQLError(f"{state}: {dtype} {list(shape)} takes {needed:,} bytes, not {data.size:,}")
    transposed = fortran and sum(size > 1 for size in shape) > 1
    strides = c_strides(shape[::-1])[::-1] if transposed else None
    return ByteTensor(dtype, shape, data.blob, data.offset, strides, descr[0] == ">" and dtype.itemsize > 1)


def snapshot_of_arrays(names: Sequence[str], tensors: Sequence[Tensor]) -> Snapshot:
    return warned_of_untyped(Snapshot.of(names, tensors))


def warned_of_untyped(snapshot: Snapshot) -> Snapshot:
    catalog = snapshot.catalog
    if untyped := catalog.name[catalog.by_dtype(lambda dtype: dtype.name.startswith("void"))].tolist():
        return snapshot.warning(
            f"numpy saved {some_of(untyped)} without a type, as it does for bfloat16 and float8; "
            "such bytes become numbers only in a view like: map '*' to bitcast(x, 'bfloat16')"
        )
    return snapshot


@lru_cache(maxsize=1024)  # The files of a dump share a few headers.
def _parse_header(header: bytes) -> tuple[str, bool, Shape]:
    """Parse a header without `numpy.lib.format`, which refuses the `<f1` that numpy uses for float8_e5m2."""
    try:
        fields = ast.literal_eval(_PYTHON_2_LONG.sub("", header.decode("latin-1").replace("\\", "/")).strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        fields = None
    match fields:
        case {"descr": descr, "fortran_order": bool(fortran), "shape": tuple(shape)}:
            return str(descr), fortran, checked_shape(shape)
    raise TensorQLError("its .npy header is damaged")


def open_file(candidate: Candidate) -> Snapshot:
    return snapshot_of_arrays([candidate.stem], [npy_tensor(Region.whole(candidate.content), candidate.head)])


FORMAT = Format(
    "npy",
    "one numpy array, named by the file's stem",
    lambda candidate: candidate.head.startswith(MAGIC),
    open_file,
    suffixes=(".npy",),
    cacheable=True,
)
