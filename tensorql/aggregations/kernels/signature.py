"""A kernel is compiled once for each signature."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal

from tensorql.core.dtypes import DType
from tensorql.core.records import dataclass


@dataclass(frozen=True)
class KernelSignature:
    """A signature holds all that a kernel is compiled for."""

    dtypes: tuple[DType, ...]
    masked: bool
    fields: tuple[str, ...]
    arrays: tuple[tuple[str, str], ...]
    """`arrays` holds the name and the type of each array that the call provides."""
    single: frozenset[str]
    """`single` names the arrays that have one value for all segments."""
    options: tuple[Hashable, ...]
    zeroed: Literal["nothing", "equal inf", "equal inf or NaN", "inf or NaN"] = "nothing"
    """`zeroed` says which positions the kernel sees as zeros."""
    skips_zeroed: bool = False
    """`skips_zeroed` says whether they also count as masked."""
