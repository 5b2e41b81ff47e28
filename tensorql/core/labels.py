"""A label is a plain value's name together with its coordinates, as in `epoch [step=3, rank=0]`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorql.core.catalog import COORDINATES, Coordinate, pins_text

NO_TENSORS = "it holds no tensors"
"""This is why a member of a series is unread. Its label is all that tells of its coordinates."""

_PIN = rf"run='(?:[^']|'')*+'|(?:{'|'.join(COORDINATES[1:])})=[0-9]{{1,18}}"
_LABEL = re.compile(rf"(.*) \[((?:{_PIN})(?:, (?:{_PIN}))*)\]", re.DOTALL)


def labelled(name: str, coordinates: Mapping[str, Coordinate]) -> str:
    """Return the label, in the form of `Catalog.label`."""
    pins = pins_text({key: coordinates[key] for key in COORDINATES if key in coordinates})
    return f"{name} [{pins}]" if pins else name


def unlabelled(label: str) -> tuple[str, dict[str, Coordinate]]:
    if (match := _LABEL.fullmatch(label)) is None:
        return label, {}
    coordinates: dict[str, Coordinate] = {}
    for pin in re.findall(_PIN, match[2]):
        key, text = pin.split("=", 1)
        coordinates[key] = text[1:-1].replace("''", "'") if key == "run" else int(text)
    return match[1], coordinates
