"""Two torch modules may be defined differently: in class, attributes and parameters."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tensorql.answer.cells import rounded
from tensorql.connection import connect, diff
from tensorql.core.dtypes import FLOAT64, narrower_float
from tensorql.core.errors import some_of
from tensorql.formats.live import tensor_of

_PLAIN = (bool, int, float, str, type(None), np.generic)
_IRRELEVANT = ("dtype", "torch_dtype", "name_or_path", "transformers_version", "inplace", "training")


def module_differences(reference: Any, port: Any, wrong: Collection[str]) -> list[str]:
    """Compare the modules without their children. `wrong` names the parameters beyond rounding."""
    if type(reference).__name__ != type(port).__name__:
        found = [f"it is {_class_of(port)}, not {_class_of(reference)}"]
    else:
        found = list(_code(reference, port))
    found += _attributes(vars(reference), vars(port))
    found += _tensors(reference, port, wrong)
    if not found and reference.training != port.training:
        found.append(f"training is {port.training}, not {reference.training}")
    if not found and all(
        hasattr(getattr(module, "config", None), "__dict__") for module in (reference, port)
    ):
        found += (f"config.{text}" for text in _attributes(vars(reference.config), vars(port.config)))
    return found


def _class_of(module: Any) -> str:
    name = type(module).__name__
    return f"an {name}" if name[0] in "AEIO" else f"a {name}"


def _code(reference: Any, port: Any) -> Iterator[str]:
    ours, theirs = (getattr(module.forward, "__func__", module.forward) for module in (reference, port))
    if getattr(ours, "__code__", None) != getattr(theirs, "__code__", None):
        yield "it has another forward"
    for table, word in (("_forward_pre_hooks", "forward pre-hook"), ("_forward_hooks", "forward hook")):
        if len(getattr(port, table)) > len(getattr(reference, table)):
            yield f"it has a {word} that the reference lacks"
        elif len(getattr(port, table)) < len(getattr(reference, table)):
            yield f"it lacks the reference's {word}"


def _attributes(ours: dict[Any, Any], theirs: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for key in ours:
        if key not in theirs or str(key).startswith("_") or key in _IRRELEVANT:
            continue
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            yield from _attributes(ours[key], theirs[key], f"{prefix}{key}.")
        elif (expected := _spelled(ours[key])) and (found := _spelled(theirs[key])) and expected != found:
            numbers = isinstance(ours[key], int | float) and isinstance(theirs[key], int | float)
            if not numbers or ours[key] != theirs[key]:
                short = [
                    f"{side[key]:.6g}" if isinstance(side[key], float) else "" for side in (theirs, ours)
                ]
                found, expected = short if all(short) and short[0] != short[1] else (found, expected)
                yield f"{prefix}{key} is {found}, not {expected}"


def _spelled(value: Any) -> str | None:
    """Return None for an object that cannot be compared by its text."""
    if isinstance(value, _PLAIN):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, list | tuple) and all(isinstance(item, _PLAIN) for item in value):
        return repr(tuple(value))
    return getattr(value, "__name__", None) if callable(value) else None


def _tensors(reference: Any, port: Any, wrong: Collection[str]) -> Iterator[str]:
    ours, theirs = (
        dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
        for module in (reference, port)
    )
    if lacking := [name for name in ours if name not in theirs]:
        yield f"it has no {some_of(lacking)}"
    if added := [name for name in theirs if name not in ours]:
        yield f"it has {some_of(added)}, which the reference lacks"
    for name in (name for name in ours if name in theirs):
        (row,) = diff({name: ours[name]}, {name: theirs[name]}).rows
        narrow = narrower_float(tensor_of(ours[name]).dtype, tensor_of(theirs[name]).dtype) or FLOAT64
        if row["status"] == "shape":
            yield f"{name} has shape {list(theirs[name].shape)}, not {list(ours[name].shape)}"
        elif row["status"] == "nonfinite":
            yield f"{name} has NaN or inf"
        elif name in wrong or (
            name not in reference._parameters and (row["rel_l2"] or 0) > narrow.epsilon / 2
        ):
            cause = _cause(name, ours[name], theirs[name]) or f"rel_l2 {rounded(row['rel_l2'])}"
            yield f"{name} differs ({cause})"


def _cause(name: str, ours: Any, theirs: Any) -> str | None:
    with connect(os.devnull) as db:
        rows = db.query("why $ref $act", ref={name: ours}, act={name: theirs}).rows
    return next((f"{row['cause']}: {row['detail']}" for row in rows if row["cause"] != "unknown"), None)
