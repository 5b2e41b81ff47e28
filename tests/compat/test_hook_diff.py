import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import tensorql

HEADER = f"""\
hook                                             status               mean_abs      max_abs         rmse
{"-" * 108}
"""
ONES = [1, 1, 1, 1]


@pytest.fixture
def hook_diff():
    def run(reference, actual, *flags):
        for path, hooks in (("r", reference), ("a", actual)):
            if hooks is not None:
                save_file({k: v if hasattr(v, "dtype") else np.float32(v) for k, v in hooks.items()}, path)
        return tensorql("hook-diff", "--reference", "r", "--actual", "a", *flags)

    return run


def test_every_status_byte_for_byte(hook_diff):
    long = "sample_sparse_structure.sampler.step_000_of_012.x_t"
    reference = {"s.10": ONES, "s.2": ONES, "gone": ONES, "Shape": np.ones((2, 3)), "nan": ONES, long: [0]}
    actual = {"s.10": ONES, "s.2": [1, 1, 1, 1.5], "Shape": np.ones((3, 2)), "nan": [1, np.nan, 1, 1]}
    actual |= {long: [1e-10], "z": ONES, "new": ONES}
    reference["image"], actual["image"] = np.uint8([0, 1]), np.uint8([1, 254])
    out = f"""{HEADER}\
Shape                                            shape-mismatch              -            -            -
  ref_shape=[2, 3] actual_shape=[3, 2]
gone                                             missing                     -            -            -
image                                            match(thresh-fail)   1.270000e2   2.530000e2   1.788994e2
nan                                              match(thresh-fail)            -            -            -
s.10                                             match              0.000000e0   0.000000e0   0.000000e0
s.2                                              match             1.250000e-1  5.000000e-1  2.500000e-1
sample_sparse_structure.sampler.step_000_of_012.x_t match            1.000000e-10 1.000000e-10 1.000000e-10

extra hooks in actual (not in reference):
  new
  z

summary:
  matched=5
  missing=1
  shape_mismatch=1
  extra=2
  worst(mean_abs=1.270000e2, max_abs=2.530000e2, rmse=1.788994e2)
  threshold_failures=2
"""
    flags = ["--fail-max-abs", "0.5"]
    for failure, flag in [
        ("missing hooks in actual", "--allow-missing"),
        ("shape mismatch detected", "--allow-shape-mismatch"),
        ("extra hooks in actual", "--allow-extra"),
        ("numeric threshold exceeded", None),
    ]:
        assert hook_diff(reference, actual, *flags) == (1, out, f"hook diff failed: {failure}\n")
        flags.append(flag)


def test_a_prefix_that_selects_nothing_fails(hook_diff):
    out = f"""{HEADER}
summary:
  matched=0
  missing=0
  shape_mismatch=0
  extra=0
  worst(mean_abs=0.000000e0, max_abs=0.000000e0, rmse=0.000000e0)
  threshold_failures=0
"""
    assert hook_diff({"a": ONES}, {"a": ONES}, "--prefix", "A") == (
        1,
        out,
        "hook diff failed: nothing compared\n",
    )


@pytest.mark.parametrize(
    ("actual", "flags", "code"),
    [
        ({"a": [1000, 0]}, [], 0),
        ({"a": [np.inf, 0]}, [], 1),
        ({"a": [0.1, 0]}, ["--fail-max-abs", "0.1"], 0),  # The float32 of 0.1 is above the float64.
        ({"a": [0.1, 0]}, ["--fail-max-abs", "0.09999999"], 1),
        ({"a": [1, 0]}, ["--fail-mean-abs", "0.5", "--fail-rmse", "0.71"], 0),
        ({"a": [1, 0]}, ["--fail-mean-abs", "0.49"], 1),
        ({"a": [1, 0]}, ["--fail-rmse", "0.7"], 1),
        ({"a": [0, 0], "b": [0]}, ["--prefix", "a"], 0),
        ({"b": [0]}, ["--allow-missing", "--allow-extra"], 1),
        ({"a": [0, 0]}, ["--fail-rmse", "nan"], 2),
        ({"a": [0, 0]}, ["--bogus"], 2),
    ],
)
def test_exit_codes(hook_diff, actual, flags, code):
    assert hook_diff({"a": [0, 0]}, actual, *flags).code == code


@pytest.mark.parametrize(
    ("hooks", "side"), [((None, {"a": ONES}), "reference"), (({"a": ONES}, None), "actual")]
)
def test_a_file_that_does_not_load(hook_diff, hooks, side):
    code, out, err = hook_diff(*hooks)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"failed to load {side} hooks: ")
    assert "no such file" in err
