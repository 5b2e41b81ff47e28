"""Quantised layers that come with no config. Each way to read them is tried against the reference."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tensorql.core.boxes import grid_shape
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.diagnose.pairing import real_rows
from tensorql.diagnose.sample import distances
from tensorql.diagnose.terms import Named, Term, X
from tensorql.diagnose.verifier import Verifier

_SCALES = ("_scale", "_scales", "_scale_inv", ".scale", ".scales", "/scale")
_ZEROS = ("_zero_point", "_zero", "_zeros", ".zero_point", ".qzeros", ".zeros", "/zero_point")
_LAST_PART = re.compile(r"[._/][^._/]*$")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_LINE = 32
_ANCHORS = 3
_MAX_REFERENCES = 2048
_NEAR = 0.6


@dataclass(frozen=True)
class Reading:
    scheme: str
    """In words. Layers that are read in the same way have the same."""
    term: Term


def find_readings(verifier: Verifier) -> dict[str, Reading]:
    """By the name of the actual's codes."""
    catalog = verifier.join.act.catalog
    narrow = catalog.by_dtype(lambda dtype: dtype.itemsize == 1 or dtype.name in ("int32", "uint32"))
    rows = {name: row for row, name in enumerate(catalog.name.tolist()) if catalog.readable[row]}
    kinds: dict[Hashable, dict[str, dict[str, Term]]] = {}
    tensor, theirs = verifier.join.act.tensor, set(verifier.join.ref.catalog.name.tolist())
    for name, row in (
        (name, row) for name, row in rows.items() if narrow[row] and len(catalog.shape[row]) > 1
    ):
        scale, zero = (_part(name, endings, rows) for endings in (_SCALES, _ZEROS))
        if scale and scale not in theirs and name not in (scale, zero):
            parts = [Named(part, tensor(rows[part])) for part in (scale, zero) if part]
            if options := dict(_options(tensor(row), *parts)):
                kinds.setdefault(catalog.dtype(row), {})[name] = options
    found = {}
    lines = _reference_lines(verifier) if kinds else np.zeros((0, _LINE))
    for layers in kinds.values() if len(lines) else ():
        scores: dict[str, float] = {}
        for name, options in layers.items():
            for scheme in options.keys() - scores.keys():
                anchors = [other for other in layers if scheme in layers[other]][:_ANCHORS]
                scores[scheme] = min(
                    _distance(verifier, layers[anchor][scheme], tensor(rows[anchor]), lines)
                    for anchor in anchors
                )
            if scores[best := min(options, key=scores.__getitem__)] < np.inf:
                found[name] = Reading(best, options[best])
    return found


def _part(codes: str, endings: tuple[str, ...], names: Mapping[str, int]) -> str | None:
    stems = codes, _LAST_PART.sub("", codes)
    return next((stem + ending for stem in stems for ending in endings if stem + ending in names), None)


def _options(codes: Tensor, scale: Named, zero: Named | None = None) -> Iterator[tuple[str, Term]]:
    if codes.dtype.itemsize > 1:
        yield from (
            _of_words(codes, scale, zero) if zero and len(codes.shape) == len(scale.tensor.shape) == 2 else ()
        )
        return
    yield from _spread(f"{codes.dtype}", X, codes.shape, scale, zero)
    if codes.dtype.kind == "int":
        shape = (*codes.shape[:-1], 2 * codes.shape[-1])
        for order, words in (("", "low"), (", order=[1, 0]", "high")):
            scheme, unpack = f"int4 with the {words} half of each byte first", f"unpack({{0}}, bits=4{order}"
            yield from _spread(scheme, Term(f"{unpack}){'' if zero else ' - 8'}", (X,)), shape, scale, zero)
            if not zero:
                yield from _spread(
                    f"signed {scheme}", Term(f"{unpack}, signed=true)", (X,)), shape, scale, None
                )


def _spread(
    scheme: str, codes: Term, shape: tuple[int, ...], scale: Named, zero: Named | None
) -> Iterator[tuple[str, Term]]:
    """Each way in which the scales could lie over the codes."""
    sizes, ways = scale.tensor.shape, {}
    if scale.tensor.numel == 1:
        ways["one scale"] = ""
        if len(sizes) == len(shape) and 1 in shape:  # One channel, so read it as its wider siblings are read.
            ways["a scale for each channel"] = ""
    elif len(sizes) == len(shape) and all(0 < own <= size for own, size in zip(sizes, shape)):
        by_block = any(own not in (1, size) for own, size in zip(sizes, shape))
        ways["a scale for each block" if by_block else "a scale for each channel"] = (
            f", block={list(grid_shape(shape, sizes))}" * by_block
        )
    elif max(sizes) == scale.tensor.numel:
        ways = {
            f"scales along axis {at}": f", axis={at}" for at, size in enumerate(shape) if size == max(sizes)
        }
    for words, where in ways.items():
        template = f"dequantize({{0}}, {{1}}{', {2}' if zero else ''}{where})"
        yield f"{scheme} with {words}", Term(template, (codes, scale, *([zero] if zero else [])))


def _of_words(codes: Tensor, scale: Named, zero: Named) -> Iterator[tuple[str, Term]]:
    """AWQ packs the outputs into words, and GPTQ the inputs. Both keep the inputs on the first axis."""
    (n_rows, n_words), (n_groups, n_out) = codes.shape, scale.tensor.shape
    per_word = n_out // max(1, zero.tensor.shape[-1] if zero.tensor.shape else 0)
    if per_word not in (4, 8, 16):
        return
    bits = 32 // per_word

    def read(axis: int, order: str = "", more: str = "") -> Term:
        block = [n_rows * (1 if axis else per_word) // n_groups, 1]
        values, zeros = (
            f"unpack({{{at}}}, bits={bits}, axis={own}{order})" for at, own in ((0, axis), (2, 1))
        )
        return Term(f"transpose(dequantize({values}, {{1}}, {zeros}{more}, block={block}))", (X, scale, zero))

    if n_words == n_out:
        yield f"gptq int{bits}", read(0, more=" + 1")
        yield f"gptq_v2 int{bits}", read(0)
    else:
        yield from [("awq int4", read(1, f", order={_AWQ_ORDER}"))] * (bits == 4)
        yield f"int{bits} packed in plain order", read(1)


def _first_lines(verifier: Verifier, tensor: Tensor) -> list[Array]:
    axes = range(len(tensor.shape))
    boxes = [
        tuple(slice(0, _LINE if at == axis else 1) for at in axes)
        for axis in axes
        if tensor.shape[axis] >= _LINE
    ]
    return list(verifier.read(tensor, boxes)) if boxes else []


def _reference_lines(verifier: Verifier) -> Array:
    rows = [
        row
        for row in np.flatnonzero(real_rows(verifier, "ref")).tolist()
        if len(verifier.shape("ref", row)) > 1
    ]
    lines = [
        line for row in rows[:_MAX_REFERENCES] for line in _first_lines(verifier, verifier.tensor("ref", row))
    ]
    return np.array(lines).reshape(-1, _LINE)


def _distance(verifier: Verifier, term: Term, codes: Tensor, reference: Array) -> float:
    """Whatever the names and layout, the lines from the first element are in some tensor of the reference."""
    try:
        lines = _first_lines(verifier, term.applied(codes))
    except TensorQLError:
        return np.inf
    found = distances(np.stack(lines), reference).min(1) if lines else np.array([np.inf])
    return float(found.clip(max=1).mean()) if found.min() < _NEAR else np.inf
