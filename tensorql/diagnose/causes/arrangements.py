"""Faults that move values and change none. Each function lists, from the shapes alone, how to undo one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations, product
from math import prod

from tensorql.core.boxes import Shape
from tensorql.core.units import counted
from tensorql.diagnose.hypothesis import Repair

_MAX_AXES_IN_ANY_ORDER = 5
_MAX_HEAD_SIZE = 1024
_MAX_PADDED_AXES = 3
_MAX_SLIDE = 16
_MAX_KERNEL = 32


def _long_sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _orders(shape: Shape) -> Iterator[list[int]]:
    """Orders of the axes that move values, one for each distinct way."""
    axes = list(range(len(shape)))
    if len(shape) <= _MAX_AXES_IN_ANY_ORDER:
        orders = [list(order) for order in permutations(axes)]
    else:
        swaps = ([{a: b, b: a}.get(axis, axis) for axis in axes] for a, b in combinations(axes, 2))
        channel_moves = [0, *axes[2:], 1], [0, axes[-1], *axes[1:-1]]
        orders = [axes[::-1], *channel_moves, *(axes[cut:] + axes[:cut] for cut in axes), *swaps]
    seen = set()
    for order in orders:
        moving = [axis for axis in order if shape[axis] > 1]
        effect = (*moving, *(shape[axis] for axis in order))
        if moving != sorted(moving) and effect not in seen:
            seen.add(effect)
            yield order


def _swapped(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], *shape[-2:][::-1])


def _permute(text: str, order: list[int]) -> str:
    is_transpose = tuple(order) == _swapped(sorted(order))
    return f"transpose({text})" if is_transpose else f"permute({text}, {order})"


def _reshape(text: str, source: Sequence[int], target: Sequence[int]) -> str:
    """Without the size that is likeliest to be an input's length, so that it holds for other inputs."""
    for axis in (0, 1):
        if list(target) == [*source[:axis], 1, *source[axis:]]:
            return f"stack({text}, axis={axis})"
        if list(source) == [*target[:axis], 1, *target[axis:]]:
            return f"squeeze({text}, axis={axis})"
    sizes = list(target)
    kept = [axis for axis, size in enumerate(sizes[:-1]) if size > 1 and size in source[:-1]]
    if kept or len(sizes) > 1:
        sizes[kept[0] if kept else int(len(sizes) > 2)] = -1
    return f"reshape({text}, {sizes})"


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def transposed(ref: Shape, act: Shape) -> Iterator[Repair]:
    if len(act) >= 2 and _swapped(act) == ref and act[-2:] != (1, 1):
        yield Repair("transpose({x})", "the last two axes are swapped")


def permuted_axes(ref: Shape, act: Shape) -> Iterator[Repair]:
    if sorted(ref) != sorted(act):
        return
    for order in _orders(act):
        if tuple(act[axis] for axis in order) == ref and tuple(order) != _swapped(sorted(order)):
            yield Repair(_permute("{x}", order), f"the reference's axes are in the order {_inverse(order)}")


def reshaped(ref: Shape, act: Shape) -> Iterator[Repair]:
    if ref != act and prod(ref) == prod(act):
        squeezes = list(ref) == _long_sizes(act)
        template = "squeeze({x})" if squeezes else _reshape("{x}", act, ref)
        yield Repair(template, f"the same values in shape {list(act)}, not {list(ref)}")


def layout(ref: Shape, act: Shape) -> Iterator[Repair]:
    """Axes permuted before a reshape, or after one."""
    if prod(ref) != prod(act):
        return
    for order in _orders(ref):
        if (stored := [ref[axis] for axis in order]) != list(act):
            detail = f"stored with its axes in the order {order}, under the shape {list(act)}"
            yield Repair(_permute(_reshape("{x}", act, stored), _inverse(order)), detail)
    for order in _orders(act):
        if (read := [act[axis] for axis in order]) != list(ref):
            detail = (
                f"the reference's memory was read as {read}, with its axes in the order {_inverse(order)}"
            )
            yield Repair(_reshape(_permute("{x}", order), read, ref), detail)


def flipped(ref: Shape, act: Shape) -> Iterator[Repair]:
    """The axes of a kernel come first or last. One reversed axis is a row order."""
    if sorted(ref) != sorted(act) or not 2 <= len(act) <= _MAX_AXES_IN_ANY_ORDER:
        return
    axes, count = list(range(len(act))), max(2, len(act) - 2)
    for order in (order for order in [axes, *_orders(act)] if tuple(act[axis] for axis in order) == ref):
        for mirrored in dict.fromkeys([tuple(axes[:count]), tuple(axes[-count:])]):
            if min(act[axis] for axis in mirrored) > 1 and (
                len(act) == 2 or max(act[a] for a in mirrored) <= _MAX_KERNEL
            ):
                key = f"{'..., ' * bool(mirrored[0])}{', '.join(['::-1'] * count)}"
                text, detail = f"{{x}}[{key}]", f"the actual is mirrored along its axes {list(mirrored)}"
                if order != axes:
                    text = _permute(text, order)
                    detail += f", and has the reference's axes in the order {_inverse(order)}"
                yield Repair(text, detail)


def swapped_halves(ref: Shape, act: Shape) -> Iterator[Repair]:
    for axis, size in enumerate(ref if ref == act else ()):
        if size % 2 == 0 and size > _MAX_SLIDE and axis in (0, len(ref) - 1):
            halves = (f"{{x}}[{':, ' * axis}{key}]" for key in (f"{size // 2}:{size}", f"0:{size // 2}"))
            yield Repair(
                f"concat({', '.join(halves)}, axis={axis})", f"the two halves of axis {axis} are swapped"
            )


def padded(ref: Shape, act: Shape) -> Iterator[Repair]:
    if len(ref) != len(act) or ref == act:
        return
    if all(own >= wanted for own, wanted in zip(act, ref)):
        for key, places in _crops(act, ref):
            yield Repair(f"{{x}}[{key}]", f"the actual has {places}")
    elif all(own <= wanted for own, wanted in zip(act, ref)):
        for key, places in _crops(ref, act):
            detail = f"the reference has {places}; to compare the rest, map the reference to x[{key}]"
            yield Repair(f"{{x}}[{key}]", detail, on_reference=True)


def _crops(large: Shape, small: Shape) -> Iterator[tuple[str, str]]:
    """Subscripts that cut one shape down to the other, with what each leaves out."""
    excess = {axis: own - wanted for axis, (own, wanted) in enumerate(zip(large, small)) if own > wanted}
    if len(excess) > _MAX_PADDED_AXES:
        return
    choices = [
        dict.fromkeys([0, more, more // 2, *range(min(more, _MAX_SLIDE) if len(excess) == 1 else 0)])
        for more in excess.values()
    ]
    for starts in product(*choices):
        key, places = [":"] * (max(excess) + 1), []
        for (axis, more), start in zip(excess.items(), starts):
            key[axis] = f"{start or ''}:{'' if start == more else start + small[axis]}"
            ends = [
                f"{count:,} more at the {end}"
                for count, end in ((start, "front"), (more - start, "end"))
                if count
            ]
            places.append(f"{' and '.join(ends)} of axis {axis}")
        yield ", ".join(key), ", ".join(places)


def rotary(ref: Shape, act: Shape) -> Iterator[Repair]:
    if ref != act:
        return
    for axis in dict.fromkeys([0, len(ref) - 1] if ref else []):
        size, along = ref[axis], f", axis={axis}" if axis else ""
        for head in dict.fromkeys([*range(4, min(size, _MAX_HEAD_SIZE) + 1, 2), size]):
            if head < 4 or head % 2 or size % head:
                continue
            where = f"{counted(size // head, 'head')} of size {head} along axis {axis}"
            arguments = f"({{x}}, heads={size // head}{along})"
            yield Repair(f"deinterleave{arguments}", f"the two halves of each head are interleaved: {where}")
            if head > 4:  # At 4 the order is its own inverse.
                yield Repair(
                    f"interleave{arguments}", f"the pairs of each head are split into halves: {where}"
                )
