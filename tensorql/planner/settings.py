"""`set` can change these settings."""

from __future__ import annotations

from collections.abc import Callable

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import parse_size
from tensorql.language import values
from tensorql.language.ast import Node

MAX_WORKERS = 1024
KERNELS = ("auto", "numpy", "compiled", "torch")


@dataclass(frozen=True)
class Setting:
    default: object
    read: Callable[[Node], object]
    description: str


def checked_workers(count: object) -> int:
    if not isinstance(count, int) or not 1 <= count <= MAX_WORKERS:
        raise TensorQLError(f"workers must be a whole number from 1 to {MAX_WORKERS}, not {count!r}")
    return count


def _workers(node: Node) -> int | None:
    return None if values.constant(node) is None else checked_workers(values.integer(node, "workers"))


def _memory(node: Node) -> int | None:
    size = values.constant(node)
    return None if size is None else parse_size(size)


def _kernel(node: Node) -> str:
    kernel = values.text(node, "kernel").lower()
    if kernel not in KERNELS:
        raise TensorQLError(f"unknown kernel '{kernel}'", node.span, [f"use one of {', '.join(KERNELS)}"])
    return kernel


SETTINGS = {
    "workers": Setting(None, _workers, "threads to use; null for every core that this process may use"),
    "memory": Setting(None, _memory, "budget for the whole process, such as '512MiB'; null for none"),
    "shortcuts": Setting(
        True, values.boolean, "use stored statistics and digests, and states already computed"
    ),
    "kernel": Setting("auto", _kernel, "'compiled', 'numpy', 'torch', or 'auto' to choose by the job"),
    "eager_metrics": Setting(False, values.boolean, "gather every metric of one plain pass; on in the REPL"),
    "strict": Setting(False, values.boolean, "also judge provenance, and fail on whatever was not read"),
}
