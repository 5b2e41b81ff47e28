import random
import re

import numpy as np
import pytest

import tensorql as tql


def test_one_failure_lists_every_failing_tensor():
    expected = {name: np.ones(3, np.float32) for name in ("fine", "off", "nan", "gone", "reshaped")}
    actual = {**expected, "off": np.float32([1, 1, 3]), "nan": np.float32([1, np.nan, 1])}
    actual["reshaped"] = np.ones((1, 3), np.float32)
    del actual["gone"]
    with pytest.raises(AssertionError) as failure:
        tql.assert_close(actual, expected)
    listed = re.findall(r"^(\w+) +(\w+) +float32", str(failure.value), re.MULTILINE)
    assert dict(listed) == {"off": "differs", "nan": "nonfinite", "gone": "missing", "reshaped": "shape"}
    assert "4 of 5 rows failed" in str(failure.value)


def test_the_tolerance_is_relative_to_expected():
    tql.assert_close(np.array([1.0]), np.array([2.0]), rtol=0.5)
    with pytest.raises(AssertionError):
        tql.assert_close(np.array([2.0]), np.array([1.0]), rtol=0.5)


@pytest.mark.parametrize("nothing", [{}, np.ones(0)])
def test_comparing_nothing_fails(nothing):
    with pytest.raises(AssertionError, match="nothing was compared"):
        tql.assert_close(nothing, nothing)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int32", "complex64"])
def test_verdicts_and_counts_agree_with_torch(dtype):
    """Torch rounds its bound to the dtype, as the docs say, so it gets 16-bit values widened."""
    torch = pytest.importorskip("torch")
    dtype, verdicts = getattr(torch, dtype), set()
    wide = torch.complex128 if dtype.is_complex else torch.float64
    judged_as = torch.float32 if dtype.itemsize == 2 else dtype
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        expected = torch.randn([rng.randint(1, 9) for _ in range(rng.randint(1, 3))], dtype=wide) * 100
        actual = expected + torch.randn_like(expected) * 10 ** rng.uniform(-4, 0.5)
        if dtype.is_floating_point and seed % 3 == 0:
            for side in rng.choice([[actual], [expected], [actual, expected]]):
                side.view(-1)[0] = rng.choice([float("nan"), float("inf"), -float("inf")])
        actual, expected = actual.to(dtype), expected.to(dtype)
        options = {
            "atol": 10 ** rng.uniform(-4, 0),
            "rtol": 10 ** rng.uniform(-5, -1),
            "equal_nan": seed % 2 == 0,
        }
        try:
            torch.testing.assert_close(actual.to(judged_as), expected.to(judged_as), **options)
            n_mismatched = 0
        except AssertionError as failure:
            n_mismatched = int(re.search(r"Mismatched elements: (\d+)", str(failure))[1])
        (row,) = tql.diff(expected, actual, expect="n_mismatch < 0", **options).rows
        assert row["n_mismatch"] == n_mismatched, seed
        verdicts.add(n_mismatched == 0)
        if n_mismatched:
            with pytest.raises(AssertionError):
                tql.assert_close(actual, expected, **options)
        else:
            tql.assert_close(actual, expected, **options)
    assert verdicts == {True, False}


def test_hipdnn_dicts_and_both_validators():
    rng = np.random.default_rng(0)
    reference = {uid: rng.standard_normal((8, 8)).astype(np.float16) for uid in (1, 2)}
    produced = {uid: values + np.float16(0.004) for uid, values in reference.items()}
    r, a = (side[2].astype(float) for side in (reference, produced))
    rel_rms = np.sqrt(np.mean((a - r) ** 2)) / max(abs(r).max(), abs(a).max())
    rows = tql.diff(reference, produced, expect="rel_rms < 0").rows
    assert [row["name"] for row in rows] == ["1", "2"]
    assert rows[1]["rel_rms"] == pytest.approx(rel_rms, rel=1e-12)

    validators = [
        lambda tol: {"atol": tol, "rtol": tol, "expect": "n_mismatch = 0 and ref_n_inf = 0"},
        lambda tol: {"expect": f"rel_rms <= {tol} and ref_n_inf = 0"},
    ]
    infinite = {1: np.float16([1, np.inf])}
    tql.assert_close(infinite, infinite)
    for validator in validators:
        tql.assert_close(produced, reference, **validator(1e-2))
        for actual, expected, tol in ((produced, reference, 1e-5), (infinite, infinite, 1e-2)):
            with pytest.raises(AssertionError):
                tql.assert_close(actual, expected, **validator(tol))
