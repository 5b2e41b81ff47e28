"""The cores and the memory decide how many tasks may run at once."""

import math
import os
from functools import cache
from pathlib import Path

from tensorql.core.errors import TensorQLError
from tensorql.core.units import MIB, format_size

PROCESS_MEMORY = 180 * MIB
"""Python with numpy, dask and LLVM takes this much."""

_CGROUP = Path("/sys/fs/cgroup")


class BudgetError(TensorQLError):
    """A memory budget is too small. The hint names one that will do."""

    budget: int
    task_memory: int
    held: int

    @staticmethod
    def of(budget: int, task_memory: int, held: int) -> "BudgetError":
        hints = [f"{math.ceil((PROCESS_MEMORY + held + task_memory) / MIB)}MiB would do"]
        if held > task_memory:
            hints.append(f"its rows take {format_size(held)}; 'where' leaves fewer")
        message = f"a memory budget of {format_size(budget)} is too small for this statement"
        error = BudgetError(message, hints=hints)
        error.budget = budget
        error.task_memory = task_memory
        error.held = held
        return error

    def covering(self, task_memory: int, held: int = 0) -> "BudgetError":
        """Return the same refusal, for a statement that has such work still to come."""
        return BudgetError.of(self.budget, max(self.task_memory, task_memory), max(self.held, held))


@cache
def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, container_cores(_CGROUP) or cores))


def container_cores(cgroup: Path) -> int | None:
    """Return the CPU quota under cgroup v2 or v1, rounded up."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        numbers = [number for name in files for number in _numbers(cgroup / name)]
        if len(numbers) == 2 and min(numbers) > 0:
            return math.ceil(numbers[0] / numbers[1])
    return None


def container_memory(cgroup: Path) -> int | None:
    limits = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    return limits[0] if limits else None


def affordable_workers(wanted: int, budget: int | None, task_memory: int, held: int = 0) -> int:
    """Return up to `wanted` workers. A container's limit lowers the count; only a stated budget refuses.

    `held` is what the statement takes beside its tasks.
    """
    fixed = PROCESS_MEMORY + held
    if budget is not None and budget < fixed + task_memory:
        raise BudgetError.of(budget, task_memory, held)
    limit = budget or container_memory(_CGROUP)
    return max(1, min(wanted, (limit - fixed) // max(1, task_memory))) if limit else wanted


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
