"""This is all that `locate` needs of a framework. `registry.py` chooses the runtime for each side."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tensorql.capture.names import ROOT, Path, with_parts
from tensorql.capture.recorder import Recorder
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.formats.live_torch import is_torch_tensor


@dataclass(frozen=True)
class Arguments:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @staticmethod
    def of(args: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
        """One argument needs no tuple."""
        if isinstance(args, Mapping):
            raise TensorQLError(
                "args is a tuple of positional arguments", hints=["pass a mapping as kwargs="]
            )
        if not isinstance(kwargs, Mapping | None):
            raise TensorQLError(f"kwargs is a mapping of keyword arguments, not a {type(kwargs).__name__}")
        return Arguments(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))


@dataclass(frozen=True)
class Request:
    """A `Request` is what the user asked for, beside the side itself."""

    arguments: Arguments
    """`arguments` is empty for a reference whose arguments are yet to be made."""
    is_reference: bool = False
    is_named: bool = False
    """`is_named` says that the user chose this runtime, which may then take what others take too."""
    ops: bool = False
    trust_remote_code: bool = False
    """Without `trust_remote_code`, no code that comes with a model may run."""


class Runtime(ABC):
    """A `Runtime` runs a reference or a port many times. A subclass needs only `call` and `record`."""

    result_name = ROOT
    """`result_name` starts the name of each thing that a call returns."""
    can_change_arguments = True
    gives_every_result = True
    """If either side does not, the port needs only the reference's first result, such as its logits."""
    compiled: Mapping[str, Any] = MappingProxyType({})
    """`compiled` gives the compiler of each torch module that runs compiled, by its path."""

    def own_copy(self, arguments: Arguments) -> Arguments:
        """Return the arguments as this side takes them. The next run must not see what this one changes."""
        return with_parts(arguments, copy_of)

    @abstractmethod
    def call(self, arguments: Arguments) -> Any:
        """Call the model untouched, as its user would, and return what it returns."""

    @abstractmethod
    def record(self, recorder: Recorder, arguments: Arguments) -> Any:
        """Call the model, pass each step through `recorder.tap`, and go on with what that gives.

        So one method both records and replays. Give `inputs=` and `weights=` where they are known, and
        `precision=` where a step computes in something coarser than its type. Return what the model returns.
        """

    def example(self) -> Arguments | None:
        """Return arguments of the form that this side was built for, if it takes no other."""
        return None

    def parameter_names(self) -> list[str]:
        """Return the names of the positional arguments, as far as they are known."""
        return []

    def restore(self) -> None:  # noqa: B027
        """Undo whatever a run did to the model. It is called after every run, and may be called again."""

    def close(self) -> None:  # noqa: B027
        """Free what the runtime holds, such as a process."""

    def can_retry(self) -> bool:
        """Tell whether a run that has just failed may succeed with another `own_copy` of the arguments."""
        return False

    def weights(self) -> Snapshot | None:
        """Return the parameters and buffers, with any quantised ones decoded, if they can be seen."""
        return None

    def settings(self) -> Mapping[str, Any]:
        """Return what its config says, under the names that a transformers config has."""
        return {}

    def borrow(self, weights: Mapping[str, Tensor]) -> set[str]:
        """Use these values for the named weights in each later `record`. Return the names that it can."""
        return set()

    def track_gradients(self) -> bool:
        """Keep torch's autograd graph in each later run, or return False if the side has none."""
        return False

    def parameters(self) -> Mapping[str, Any]:
        """Return the torch tensors, other than arguments, whose gradients are to be compared."""
        return {}

    def module(self, node: str) -> Any:
        """Return the torch module that computes a step, or None."""
        return None


def positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in function may have no signature.
        return []
    return [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]


def copy_of(keys: Path, argument: Any) -> Any:
    return argument.detach().clone() if is_torch_tensor(argument) else copy.deepcopy(argument)
