"""Plants faults with numpy alone. Each returns the faulty array and its inverse, or None if it cannot."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from support.why import query

ROUNDINGS = (None, "bfloat16", "bfloat16 as float32")


def transposed(w, rng):
    return (w.T, np.transpose) if w.ndim == 2 and min(w.shape) > 2 else None


def permuted_axes(w, rng):
    order = [(1, 0, 2, 3), (0, 2, 3, 1), (2, 3, 1, 0), (3, 2, 0, 1)][rng.integers(4)]
    return w.transpose(order), lambda a: a.transpose(np.argsort(order))


def layout(w, rng):
    order = [(0, 2, 3, 1), (3, 2, 1, 0), (1, 0, 2, 3)][rng.integers(3)] if w.ndim == 4 else (1, 0)
    if w.ndim == 1 or w.transpose(order).shape == w.shape:
        return None
    moved = w.transpose(order)
    return moved.reshape(w.shape), lambda a: a.reshape(moved.shape).transpose(np.argsort(order))


def reshaped(w, rng):
    return w.reshape(
        [(-1,), (1, *w.shape), (*w.shape, 1, 1)][rng.integers(w.ndim == 1, 3)]
    ), lambda a: a.reshape(w.shape)


def _reordered(w, order, axis):
    return w.take(order, axis), lambda a: a.take(np.argsort(order), axis)


def rotary(w, rng):
    axis, head = rng.choice([0, 0, -1]), rng.choice([16, 32, 64])
    grid = [(-1, 2, head // 2), (-1, head // 2, 2)][rng.integers(2)]
    size = w.shape[axis]
    return (
        None if size % head else _reordered(w, np.arange(size).reshape(grid).swapaxes(1, 2).reshape(-1), axis)
    )


def permuted_rows(w, rng):
    axis = rng.choice([0, 0, -1])
    size, order = w.shape[axis], np.arange(w.shape[axis])
    if size % 48 and w.size != 65_536:
        return None
    pair = rng.choice(size, 2, replace=False)
    order[pair] = order[pair[::-1]]
    fused = np.arange(size).reshape(4 if size % 3 else 3, -1, 8).swapaxes(0, 1).reshape(-1)
    orders = [rng.permutation(size), np.roll(np.arange(size), size // 3), np.arange(size)[::-1], fused, order]
    return _reordered(w, orders[rng.integers(4 + (w.ndim > 1))], axis)


def scaled(w, rng):
    factor = np.float32(rng.choice([2, 0.5, -1, 0.125, 576**0.5, 768**-0.5, 255, rng.uniform(1.1, 10)]))
    return w * factor, lambda a: a / factor


def offset(w, rng):
    shift = np.float32(
        rng.choice([1, -1]) if w.ndim == 1 and w.std() > 0.02 else rng.uniform(0.5, 3) * w.std()
    )
    return w + shift, lambda a: a - shift


def padded(w, rng):
    axis, more = rng.integers(w.ndim), int(rng.choice([1, 3, 47, 64]))
    front = more * rng.integers(2)
    widths = [(front, more - front) if at == axis else (0, 0) for at in range(w.ndim)]
    kept = np.arange(w.shape[axis]) + front
    return np.pad(w, widths, rng.choice(["constant", "mean"])), lambda a: a.take(kept, axis)


def unchanged(w, rng):
    return w, np.asarray


def rounded(w, rng):
    narrow = w.astype(ml_dtypes.bfloat16).astype(np.float32)
    return None if np.allclose(narrow, w, 1e-6, 1e-5) else (narrow, np.asarray)


# The cause to be named, and the faults in the order in which they happen.
FAULTS = {
    **{
        fault.__name__: (fault.__name__, [fault])
        for fault in (transposed, permuted_axes, layout, reshaped, rotary)
    },
    **{
        fault.__name__: (fault.__name__, [fault])
        for fault in (permuted_rows, scaled, offset, padded, rounded)
    },
    "renamed": ("renamed", [unchanged]),
    "tied": ("tied", [unchanged]),
    "renamed, transposed": ("renamed", [transposed]),
    "renamed, rotary": ("renamed", [rotary]),
    "renamed, offset": ("renamed", [offset]),
    "transposed, scaled": ("transposed", [scaled, transposed]),
    "padded, offset": ("padded", [offset, padded]),
}


@dataclass
class Planted:
    ref: dict
    act: dict
    name: str
    cause: str
    least_error: float
    """The `rel_l2` that the true inverse leaves."""


def stored(array, rounding):
    narrow = np.ascontiguousarray(array).astype(ml_dtypes.bfloat16 if rounding else np.float32)
    return narrow if rounding == "bfloat16" else narrow.astype(np.float32)


def plant(kind, rounding, draw, rng, noise=0.0):
    """`draw()` gives a float32 vector or matrix. `noise` is a share of its spread."""
    cause, faults = FAULTS[kind]
    while True:
        w = draw()
        if kind == "permuted_axes" or (kind == "layout" and rng.random() < 0.5):
            w = np.resize(w, (w.size // 72, 8, 3, 3))  # The same values as a convolution's weight.
        faulty, inverses = w, []
        if noise:
            faulty = w + np.float32(noise * w.std()) * rng.standard_normal(w.shape, np.float32)
        for fault in faults:
            if (made := fault(faulty, rng)) is not None:
                faulty = made[0]
                inverses.append(made[1])
        if len(inverses) == len(faults) and len(w) > 1 and w.std() > 1e-3:
            break
    rounding = None if kind == "rounded" else rounding
    restored = stored(faulty, rounding).astype(np.float32)
    for inverse in reversed(inverses):
        restored = inverse(restored)
    least_error = np.linalg.norm((restored - w).astype(float)) / np.linalg.norm(w.astype(float))
    ref, act = {"layer.weight": w}, {"layer.weight": stored(faulty, rounding)}
    if cause == "tied":
        ref["embed.weight"], act = w, {"embed.weight": act["layer.weight"]}
    if cause == "renamed":  # Among strangers with the very same statistics.
        strangers = {f"var_{n}": rng.permutation(faulty.reshape(-1)).reshape(faulty.shape) for n in (1, 3)}
        strangers = (
            strangers
            if w.ndim > 1
            else {name: array * np.float32(1.01) + draw().flat[0] * w for name, array in strangers.items()}
        )
        act = {"var_2": act["layer.weight"]} | {
            name: stored(array, rounding) for name, array in strangers.items()
        }
    return Planted(ref, act, "layer.weight", cause, least_error)


def score(case):
    """The cause that is named, whether the joined fix works (None if there is none), and the row."""
    result = query("why $ref $act", ref=case.ref, act=case.act)
    row = next((row for row in result.rows if row["name"] == case.name), {"cause": None, "fix": None})
    if not row["fix"]:
        return row["cause"], None, row
    text = f"diff $ref ($act | {result.summary['fix']}) where name = $name"
    [after] = query(text, ref=case.ref, act=case.act, name=case.name).rows
    at_floor = after["status"] == "differs" and after["rel_l2"] <= 1.1 * float(case.least_error)
    return row["cause"], after["status"] in ("equal", "close") or at_floor, row | {"after": after["status"]}


def decoys(w, rng):
    """Pairs that differ by noise or chance alone, so that any named cause is invented."""

    def noise(size):
        return (size * w.std() * rng.standard_normal(w.shape)).astype(np.float32)

    for rounding in ROUNDINGS:
        yield (
            {"w": w},
            {
                "w": stored(
                    w + noise(rng.choice([0.03, 0.1, 0.5]) if rounding else 10 ** rng.uniform(-4, 0)),
                    rounding,
                )
            },
        )
    yield {"w": w}, {"w": w * (1 + (0.05 * rng.standard_normal(w.shape)).astype(np.float32))}
    yield {"w": w}, {"w": w.mean() + noise(1)}
    yield {"w": w}, {"w": (w.mean() + noise(1)).T.copy()}
    yield {"w": w}, {"module.w": w.mean() + noise(1)}
