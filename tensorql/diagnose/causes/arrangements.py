"""Some faults move values and change none. The shapes alone say how each could be undone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, permutations, product
from math import prod

from tensorql.answer import notes
from tensorql.core.boxes import Shape, long_sizes
from tensorql.diagnose.repairs import Repair

_MAX_AXES_IN_ANY_ORDER = 5
_MAX_HEAD_SIZE = 1024
_MAX_PADDED_AXES = 3
_MAX_SLIDE = 16
_MAX_KERNEL = 32

TRANSPOSE = Repair("transposed", "transpose({x})", notes.Remark.TRANSPOSED)


@lru_cache(maxsize=1024)
def rearrangements(ref: Shape, act: Shape) -> list[Repair]:
    """Where several fit equally well, the earlier one is named."""
    kinds = transposed, permuted_axes, reshaped, layout, padded, rotary, swapped_halves, flipped
    return [repair for kind in kinds for repair in kind(ref, act)]


def _orders(shape: Shape) -> Iterator[list[int]]:
    """Yield orders of the axes that move values, one for each distinct way."""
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


def _permute(text: str, order: Sequence[int]) -> str:
    is_transpose = tuple(order) == _swapped(sorted(order))
    return f"transpose({text})" if is_transpose else f"permute({text}, {list(order)})"


def _reshape(text: str, source: Sequence[int], target: Sequence[int]) -> str:
    """Leave out the size that is likeliest to be an input's length, so that it holds for other inputs."""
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


def _inverse(order: list[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def transposed(ref: Shape, act: Shape) -> Iterator[Repair]:
    if len(act) >= 2 and _swapped(act) == ref and act[-2:] != (1, 1):
        yield TRANSPOSE


def permuted_axes(ref: Shape, act: Shape) -> Iterator[Repair]:
    if sorted(ref) != sorted(act):
        return
    for order in _orders(act):
        if tuple(act[axis] for axis in order) == ref and tuple(order) != _swapped(sorted(order)):
            yield Repair("permuted_axes", _permute("{x}", order), notes.AxisOrder(_inverse(order)))


def reshaped(ref: Shape, act: Shape) -> Iterator[Repair]:
    if ref != act and prod(ref) == prod(act):
        template = "squeeze({x})" if list(ref) == long_sizes(act) else _reshape("{x}", act, ref)
        yield Repair("reshaped", template, notes.Reshaped(act, ref))


def layout(ref: Shape, act: Shape) -> Iterator[Repair]:
    """The axes were permuted before a reshape, or after one."""
    if prod(ref) != prod(act):
        return
    for order in _orders(ref):
        if (stored := [ref[axis] for axis in order]) != list(act):
            template = _permute(_reshape("{x}", act, stored), _inverse(order))
            yield Repair("layout", template, notes.StoredAs(tuple(order), act))
    for order in _orders(act):
        if (read := [act[axis] for axis in order]) != list(ref):
            template = _reshape(_permute("{x}", order), read, ref)
            yield Repair("layout", template, notes.ReadAs(tuple(read), _inverse(order)))


def flipped(ref: Shape, act: Shape) -> Iterator[Repair]:
    """The axes of a kernel come first or last. One reversed axis is a row order."""
    if sorted(ref) != sorted(act) or not 2 <= len(act) <= _MAX_AXES_IN_ANY_ORDER:
        return
    axes = list(range(len(act)))
    count = max(2, len(act) - 2)
    orders = (order for order in [axes, *_orders(act)] if tuple(act[axis] for axis in order) == ref)
    for order, mirrored in product(orders, dict.fromkeys([tuple(axes[:count]), tuple(axes[-count:])])):
        sizes = [act[axis] for axis in mirrored]
        if min(sizes) == 1 or (len(act) > 2 and max(sizes) > _MAX_KERNEL):
            continue
        template = f"{{x}}[{'..., ' if mirrored[0] else ''}{', '.join(['::-1'] * count)}]"
        if order == axes:
            yield Repair("flipped", template, notes.Mirrored(mirrored, None))
        else:
            yield Repair("flipped", _permute(template, order), notes.Mirrored(mirrored, _inverse(order)))


def swapped_halves(ref: Shape, act: Shape) -> Iterator[Repair]:
    for axis, size in enumerate(ref if ref == act else ()):
        if size % 2 == 0 and size > _MAX_SLIDE and axis in (0, len(ref) - 1):
            halves = (f"{{x}}[{':, ' * axis}{key}]" for key in (f"{size // 2}:{size}", f"0:{size // 2}"))
            template = f"concat({', '.join(halves)}, axis={axis})"
            yield Repair("permuted_rows", template, notes.HalvesSwapped(axis))


def padded(ref: Shape, act: Shape) -> Iterator[Repair]:
    if len(ref) != len(act) or ref == act:
        return
    if all(own >= wanted for own, wanted in zip(act, ref)):
        yield from _crops(act, ref, on_reference=False)
    elif all(own <= wanted for own, wanted in zip(act, ref)):
        yield from _crops(ref, act, on_reference=True)


def _crops(large: Shape, small: Shape, on_reference: bool) -> Iterator[Repair]:
    excess = {axis: own - wanted for axis, (own, wanted) in enumerate(zip(large, small)) if own > wanted}
    if len(excess) > _MAX_PADDED_AXES:
        return
    slide = _MAX_SLIDE if len(excess) == 1 else 0
    choices = [dict.fromkeys([0, more, more // 2, *range(min(more, slide))]) for more in excess.values()]
    for starts in product(*choices):
        key = [":"] * (max(excess) + 1)
        extras = []
        for (axis, more), start in zip(excess.items(), starts):
            key[axis] = f"{start or ''}:{'' if start == more else start + small[axis]}"
            extras.append((axis, start, more - start))
        subscript = ", ".join(key)
        note = notes.Padded(tuple(extras), subscript, on_reference)
        yield Repair("padded", f"{{x}}[{subscript}]", note, on_reference=on_reference)


def rotary(ref: Shape, act: Shape) -> Iterator[Repair]:
    for axis in dict.fromkeys([0, len(ref) - 1] if ref and ref == act else []):
        size = ref[axis]
        for head in dict.fromkeys([*range(4, min(size, _MAX_HEAD_SIZE) + 1, 2), size]):
            if head < 4 or head % 2 or size % head:
                continue
            yield rotary_repair(size // head, head, axis, is_interleaved=True)
            if head > 4:  # At 4 the order is its own inverse.
                yield rotary_repair(size // head, head, axis, is_interleaved=False)


def rotary_repair(heads: int, size: int, axis: int, is_interleaved: bool) -> Repair:
    function = "deinterleave" if is_interleaved else "interleave"
    template = f"{function}({{x}}, heads={heads}{f', axis={axis}' if axis else ''})"
    return Repair("rotary", template, notes.Rotary(heads, size, axis, is_interleaved))
