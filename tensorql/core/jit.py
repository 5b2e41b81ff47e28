"""How every numba loop is compiled. Importing this imports numba."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """A cache that is full, read-only or damaged costs a compilation, never the answer."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling damaged bytes can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


def jit(function: Callable[..., Any]) -> Any:
    """Compiled on first use and cached on disk. It may reorder sums, but never assumes away NaN or inf."""
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})(function)
    with suppress(RuntimeError):  # There is no writable folder for the cache.
        compiled._cache = _OptionalCache(function)
    return compiled
