"""What `locate` needs of a framework. `adapters.py` chooses the class for each thing that users pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorql.capture.writer import Writer
from tensorql.core.dtypes import DType


@dataclass(frozen=True)
class Arguments:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class ModelSide(ABC):
    """A reference or a port that can be run several times, with the same result, and is left unchanged."""

    @abstractmethod
    def run(self, writer: Writer, arguments: Arguments) -> None:
        """Pass the result of each step through `writer.tap`, and go on with what that returns.

        So one method records and replays: the writer holds the reference, already under this side's names
        and layouts. Give `inputs=` where it is known. Name the arguments `input:NAME` with `kind='input'`,
        and what the run returns `output` or `output:NAME`.
        """

    def in_precision(self, dtype: DType, like: ModelSide) -> ModelSide | None:
        """The same computation with floats of this type, as `like` would hold them; None if there is none."""
        return None

    def module(self, node: str) -> Any:
        """Return the torch module that computes a step, or None."""
        return None
