"""What another package needs to add a format.

It builds a `Format` and names it under the entry point group `tensorql.formats`. docs/formats.md has an
example.
"""

from tensorql.dtypes import DType, dtype_named
from tensorql.sources.blob import Blob
from tensorql.sources.location import Location
from tensorql.sources.registry import Candidate, Format
from tensorql.sources.snapshot import Snapshot
from tensorql.sources.tensor import ByteTensor, Tensor, Undecodable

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
