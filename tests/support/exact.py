"""The metrics in exact rational arithmetic, written from their definitions."""

import math
from collections import Counter
from decimal import Context, Decimal
from fractions import Fraction

import numpy as np

_WIDE = Context(prec=40, Emax=10**6, Emin=-(10**6))


def _decimal(x):
    x = Fraction(x)
    return _WIDE.divide(Decimal(x.numerator), Decimal(x.denominator))


def real(x):
    return float(_decimal(x))


def root(x):
    return float(_WIDE.sqrt(_decimal(x)))


def decibels(power_ratio):
    return 10 * float(_WIDE.log10(_decimal(power_ratio)))


def numbers(array):
    """Python numbers that hold the array's values exactly."""
    flat = array.reshape(-1)
    with np.errstate(invalid="ignore"):
        return flat.tolist() if flat.dtype.kind in "iub" else flat.astype(np.float64).tolist()


def over(top, bottom, finish=real):
    return 0.0 if top == 0 else math.inf if bottom == 0 else finish(Fraction(top) / bottom)


def diff(ref, act, atol, rtol):
    """For finite arrays. Large ones are quick if they hold few distinct pairs."""
    listed = list(zip(numbers(ref), numbers(act)))
    pairs = [(Fraction(r), Fraction(a), count) for (r, a), count in Counter(listed).items()]
    n = len(listed)

    def total(term):
        return sum(term(r, a) * count for r, a, count in pairs)

    def largest(term):
        return max(term(r, a) for r, a, _ in pairs)

    dd, rr, aa = total(lambda r, a: (a - r) ** 2), total(lambda r, a: r * r), total(lambda r, a: a * a)
    sum_r, sum_a, ra = total(lambda r, a: r), total(lambda r, a: a), total(lambda r, a: r * a)
    m2_r, m2_a, co = rr - sum_r**2 / n, aa - sum_a**2 / n, ra - sum_r * sum_a / n
    max_d, max_r, max_a = (
        largest(lambda r, a: abs(a - r)),
        largest(lambda r, a: abs(r)),
        largest(lambda r, a: abs(a)),
    )
    mean_abs = total(lambda r, a: abs(a - r)) / n
    mean_r = total(lambda r, a: abs(r)) / n
    update_ratio = mean_abs / (mean_r + Fraction(1e-9))
    worst = {(r, a) for r, a, _ in pairs if real(abs(a - r)) == real(max_d)}
    at = next(at for at, pair in enumerate(listed) if pair in worst)
    n_mismatch = total(lambda r, a: real(abs(a - r)) > atol + rtol * real(abs(r)))
    return {
        "max_abs": real(max_d),
        "mean_abs": real(mean_abs),
        "rmse": root(dd / n),
        "bias": real((sum_a - sum_r) / n),
        "rel_err": None if max_d and not max_r else over(max_d, max_r),
        "max_rel": None
        if total(lambda r, a: a != r == 0)
        else real(largest(lambda r, a: abs((a - r) / (r or 1)))),
        "rel_l2": over(dd, rr, root),
        "sqnr": math.inf if dd == 0 else -math.inf if rr == 0 else decibels(rr / dd),
        "rel_rms": over(dd / n, max(max_r, max_a) ** 2, root),
        "nmse": over(dd, m2_r),
        "psnr": math.inf if dd == 0 else -math.inf if rr == 0 else decibels(max_r**2 * n / dd),
        "cosine": 1.0 if dd == 0 else _signed_root(ra, rr * aa) if rr and aa else 0.0,
        "pearson": 1.0 if dd == 0 else _signed_root(co, m2_r * m2_a) if m2_r and m2_a else None,
        "update_ratio": None if max_d and mean_r < 1e-8 and update_ratio < 1 else real(update_ratio),
        "n_compared": n,
        "n_diff": total(lambda r, a: r != a),
        "n_mismatch": n_mismatch,
        "mismatch_pct": over(100 * n_mismatch, n),
        "worst_index": [int(i) for i in np.unravel_index(at, ref.shape)],
        "ref_value": listed[at][0],
        "act_value": listed[at][1],
    }


def ratios(ref, act, low, high):
    """`k3`, `mean_ratio` and `ratio_pct(low, high)` of finite arrays."""
    counts = Counter(Fraction(a) - Fraction(r) for r, a in zip(numbers(ref), numbers(act)))

    def mean(term):
        return real(sum(term(d) * count for d, count in counts.items()) / Fraction(counts.total()))

    return {
        "k3": mean(lambda d: _exp(d) - 1 - d),
        "mean_ratio": mean(lambda d: _exp(abs(d))),
        "ratio_pct": mean(lambda d: 100 * (low <= _exp(d) <= high)),
    }


def _exp(x):
    """It has digits enough for the square of 1e-300 to show beside 1. No float64 mean holds e^2000."""
    context = Context(prec=700)
    x = min(max(x, -2000), 2000)
    return Fraction(context.exp(context.divide(Decimal(x.numerator), Decimal(x.denominator))))


def _signed_root(top, squared_bottom):
    return root(top**2 / squared_bottom) * (-1 if top < 0 else 1)


def stats(array):
    listed = numbers(array)
    finite = [(Fraction(x), count) for x, count in Counter(filter(math.isfinite, listed)).items()]
    n, n_zero = sum(count for _, count in finite), listed.count(0)
    counts = {
        "n_nan": sum(map(math.isnan, listed)),
        "n_posinf": listed.count(math.inf),
        "n_neginf": listed.count(-math.inf),
        "n_zero": n_zero,
        "n_neg": sum(count for x, count in finite if x < 0),
        "n_pos": sum(count for x, count in finite if x > 0),
        "zero_pct": over(100 * n_zero, len(listed)),
    }
    if not n:
        return counts | dict.fromkeys(("min", "max", "mean", "std", "abs_mean", "absmax", "l2"))
    mean = sum(x * count for x, count in finite) / n
    return counts | {
        "min": real(min(finite)[0]),
        "max": real(max(finite)[0]),
        "mean": real(mean),
        "std": root(sum((x - mean) ** 2 * count for x, count in finite) / max(1, n - 1)),
        "abs_mean": real(sum(abs(x) * count for x, count in finite) / n),
        "absmax": real(max(abs(x) for x, _ in finite)),
        "l2": root(sum(x * x * count for x, count in finite)),
    }


OF_NARROW_SUMS = {"mean_abs", "rmse", "rel_l2", "rel_rms", "nmse", "update_ratio"}
IN_DECIBELS = {"sqnr", "psnr"}


def disagreements(row, expected, in_float32=False):
    """The columns that miss the promised accuracy. That is 1e-6 for those that are summed `in_float32`."""
    absolute = dict.fromkeys(("cosine", "pearson", "sqnr", "psnr"), 1e-9)
    absolute |= {"bias": 1e-9 * expected.get("mean_abs", 0), "mean": 1e-9 * (expected.get("abs_mean") or 0)}

    def agree(column, want):
        if not isinstance(want, float) or row[column] is None or column.endswith("_value"):
            return row[column] == want
        if in_float32 and column in OF_NARROW_SUMS:
            return math.isclose(row[column], want, rel_tol=1e-6)
        if in_float32 and column in (*IN_DECIBELS, "cosine", "pearson"):
            return math.isclose(
                row[column], want, abs_tol=20 * math.log10(1 + 1e-6) if column in IN_DECIBELS else 1e-6
            )
        return math.isclose(row[column], want, rel_tol=1e-9, abs_tol=max(1e-320, absolute.get(column, 0)))

    return {column: (row[column], want) for column, want in expected.items() if not agree(column, want)}
