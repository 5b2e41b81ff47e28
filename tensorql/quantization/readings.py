"""A layer that has no config and no known scheme can still be read in a few likely ways.

A *reading* is a name in words and a view expression, with {0} for the codes, {1} for the scales and
{2} for the zero points. `why` tries each against the reference.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from tensorql.core.boxes import Shape, grid_shape
from tensorql.core.tensor import Tensor
from tensorql.quantization.schemes.gptq import word_readings

_SCALES = ("_scale", "_scales", "_scale_inv", ".scale", ".scales", "/scale")
_ZEROS = ("_zero_point", "_zero", "_zeros", ".zero_point", ".qzeros", ".zeros", "/zero_point")
_LAST_PART = re.compile(r"[._/][^._/]*$")


def factor_names(codes: str, names: Collection[str]) -> tuple[str | None, str | None]:
    """Return the names of the scales and of the zero points that seem to belong to these codes."""
    return _beside(codes, _SCALES, names), _beside(codes, _ZEROS, names)


def _beside(codes: str, endings: Sequence[str], names: Collection[str]) -> str | None:
    for stem in (codes, _LAST_PART.sub("", codes)):
        for ending in endings:
            if stem + ending in names:
                return stem + ending
    return None


def readings(codes: Tensor, scale: Tensor, zero: Tensor | None = None) -> Iterator[tuple[str, str]]:
    if codes.dtype.itemsize > 1:
        if zero is not None and len(codes.shape) == len(scale.shape) == 2:
            yield from word_readings(codes.shape, scale.shape, zero.shape)
        return
    factors = "{1}" if zero is None else "{1}, {2}"
    for form, values, shape in _forms_of_bytes(codes, has_zero=zero is not None):
        for spread, options in _spreads(shape, scale).items():
            yield f"{form} with {spread}", f"dequantize({values}, {factors}{options})"


def _forms_of_bytes(codes: Tensor, has_zero: bool) -> Iterator[tuple[str, str, Shape]]:
    """Yield what one-byte codes could be: in words, as an expression, and with the shape that it gives."""
    yield str(codes.dtype), "{0}", codes.shape
    if codes.dtype.kind != "int":
        return
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    for half, order in (("low", ""), ("high", ", order=[1, 0]")):
        form = f"int4 with the {half} half of each byte first"
        nibbles = f"unpack({{0}}, bits=4{order})"
        if has_zero:
            yield form, nibbles, shape
        else:
            yield form, f"{nibbles} - 8", shape
            yield f"signed {form}", f"unpack({{0}}, bits=4{order}, signed=true)", shape


def _spreads(shape: Shape, scale: Tensor) -> dict[str, str]:
    """Return each way in which the scales could lie over the codes, with the options that say so."""
    sizes = scale.shape
    same_rank = len(sizes) == len(shape)
    if scale.numel == 1:
        if same_rank and 1 in shape:  # It has one channel, so it is also read as its wider siblings are.
            return {"one scale": "", "a scale for each channel": ""}
        return {"one scale": ""}
    if same_rank and all(0 < own <= size for own, size in zip(sizes, shape)):
        if all(own in (1, size) for own, size in zip(sizes, shape)):
            return {"a scale for each channel": ""}
        return {"a scale for each block": f", block={list(grid_shape(shape, sizes))}"}
    if max(sizes) != scale.numel:
        return {}
    axes = [axis for axis, size in enumerate(shape) if size == scale.numel]
    return {f"scales along axis {axis}": f", axis={axis}" for axis in axes}
