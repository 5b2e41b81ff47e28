"""How every compiled loop is compiled. Importing this imports numba."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def jit(function: Callable[..., Any]) -> Any:
    """Compiled on first use and cached on disk. It may reorder sums, but never assumes away NaN or inf."""
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc", "contract", "nsz"},
    }
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(**options)(function)
