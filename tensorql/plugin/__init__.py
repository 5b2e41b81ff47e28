"""This package exports what another package needs to add a format.

It builds a `Format` and names it under the entry point group `tensorql.formats`.
docs/internals/extending.md has an example.
"""

from tensorql.core.blob import Blob
from tensorql.core.dtypes import DType, dtype_named
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.registry import Candidate, Format
from tensorql.io.location import Location

__all__ = [
    "Blob",
    "ByteTensor",
    "Candidate",
    "DType",
    "Format",
    "Location",
    "Snapshot",
    "Tensor",
    "Undecodable",
    "dtype_named",
]
