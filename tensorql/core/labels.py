"""A plain value's name together with its coordinates, as in `epoch [step=3, rank=0]`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorql.core.catalog import COORDINATES

_PIN = rf"(?:{'|'.join(COORDINATES)})=[0-9]{{1,18}}"
_LABEL = re.compile(rf"(.*) \[({_PIN}(?:, {_PIN})*)\]", re.DOTALL)


def labelled(name: str, coordinates: Mapping[str, int]) -> str:
    """In the form of `Catalog.label`."""
    pins = ", ".join(f"{key}={coordinates[key]}" for key in COORDINATES if key in coordinates)
    return f"{name} [{pins}]" if pins else name


def unlabelled(label: str) -> tuple[str, dict[str, int]]:
    if (match := _LABEL.fullmatch(label)) is None:
        return label, {}
    return match[1], {key: int(value) for key, value in (pin.split("=") for pin in match[2].split(", "))}
