"""Every run draws the same random numbers, and the user's generators end as they began."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np


class RandomState:
    """A `RandomState` holds the global generators of Python, numpy, MLX and each torch device in use."""

    def __init__(self) -> None:
        self._setters: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        self._generators = list(_torch_generators())
        self._setters += [
            partial(generator.set_state, generator.get_state()) for generator in self._generators
        ]
        self._mlx = sys.modules.get("mlx.core")
        if self._mlx:
            high, low = self._mlx.random.state[0].tolist()
            self._setters.append(partial(self._mlx.random.seed, high << 32 | low))

    def seed(self) -> None:
        random.seed(0)
        np.random.seed(0)
        if self._mlx:
            self._mlx.random.seed(0)
        for generator in self._generators:
            generator.manual_seed(0)

    def restore(self) -> None:
        for setter in self._setters:
            setter()


def _torch_generators() -> Iterator[Any]:
    """`torch.manual_seed` would also seed a device that starts later, and that could not be undone."""
    if (torch := sys.modules.get("torch")) is None:
        return
    yield torch.default_generator
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            yield from backend.default_generators
    if torch.backends.mps.is_available():
        yield torch.mps._get_default_mps_generator()
