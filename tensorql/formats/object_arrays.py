"""numpy pickles an array of objects. One that holds sequences is parsed as data, for a tensor each."""

from __future__ import annotations

from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.formats.pytorch.pickles import Unpickler
from tensorql.formats.pytorch.tensors import Checkpoint
from tensorql.io.region import Region, RegionReader


def pickled_sequences(data: Region) -> list[Tensor] | None:
    """Return None if the pickle holds anything else, which leaves the array unchecked."""
    try:
        return Checkpoint(_no_storage, big_endian=False).sequences(Unpickler(RegionReader(data)).load())
    except (TensorQLError, ValueError, TypeError, AttributeError, LookupError, RecursionError):
        return None


def _no_storage(key: str) -> Region:
    raise TensorQLError(f"its storage '{key}' is missing")
