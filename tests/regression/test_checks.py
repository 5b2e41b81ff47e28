"""What `check` accepts and refuses, with a full baseline and with a compact one."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.baselines import BASELINE, check

from tensorql import TensorQLError

WEIGHT = np.random.default_rng(0).standard_normal((8, 8))
OUTPUTS = {"w": WEIGHT, "b": WEIGHT[0]}
pytestmark = pytest.mark.parametrize("compact", [False, True], ids=["full", "compact"])


def with_element(value, at=(2, 3)):
    weight = WEIGHT.copy()
    weight[at] = value
    return OUTPUTS | {"w": weight}


@pytest.mark.parametrize(
    ("status", "broken"),
    [
        ("nonfinite", with_element(np.nan)),
        ("nonfinite", with_element(np.inf)),
        ("missing", {"b": WEIGHT[0]}),
        ("extra", OUTPUTS | {"more": WEIGHT}),
        ("shape", OUTPUTS | {"w": WEIGHT.reshape(4, 16)}),
        ("shape", OUTPUTS | {"w": WEIGHT[None]}),
    ],
)
def test_a_broken_tensor_fails_any_gate(compact, status, broken):
    check(OUTPUTS, update=True, compact=compact)
    for expect in (None, "true", "not rel_l2 > 1e9"):
        with pytest.raises(AssertionError, match=f"1 {status}"):
            check(broken, compact=compact, expect=expect)


@pytest.mark.parametrize("broken", [with_element(np.nan), {}, np.zeros(0)])
def test_what_could_never_pass_is_not_recorded(compact, broken):
    check(OUTPUTS, update=True, compact=compact)
    before = BASELINE.read_bytes()
    with pytest.raises(AssertionError, match="nothing was recorded"):
        check(broken, update=True, compact=compact)
    assert BASELINE.read_bytes() == before


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_expected_nans_and_infinities_must_stay_in_place(compact, value):
    options = {"compact": compact, "equal_nan": True, "expect": "rel_l2 < 10"}
    check(with_element(value), update=True, **options)
    check(with_element(value), **options)
    for changed in (with_element(value, (3, 2)), with_element(np.inf), OUTPUTS):
        with pytest.raises(AssertionError, match="1 nonfinite"):
            check(changed, **options)


@pytest.mark.parametrize(
    "values",
    [
        *((WEIGHT * 3).astype(t) for t in ("f2", ">f4", "i1", ml_dtypes.bfloat16, ml_dtypes.float8_e3m4)),
        *((1 + 1j * WEIGHT).astype(t) for t in ("c8", "c16")),
        *(WEIGHT * scale for scale in (1e300, 1e-300)),
        WEIGHT > 0,
        2**62 + np.arange(64).reshape(8, 8),
    ],
    ids=lambda values: values.dtype.name,
)
def test_every_type_is_kept_and_the_bytes_depend_on_the_values_alone(compact, values):
    check({"a": values, "b": values[0, 0]}, update=True, compact=compact)
    first = BASELINE.read_bytes()
    BASELINE.unlink()
    check({"b": values[0, 0], "a": np.asfortranarray(values)}, update=True, compact=compact)
    assert BASELINE.read_bytes() == first
    check({"a": values, "b": values[0, 0]}, compact=compact, expect="status = 'equal'")
    with pytest.raises(AssertionError, match="1 differs"):
        check({"a": values.T, "b": values[0, 0]}, compact=compact)


def test_where_and_a_noise_floor(compact):
    check(OUTPUTS, update=True, compact=compact)
    check(with_element(9), compact=compact, where="name != 'w'")
    with pytest.raises(AssertionError, match="nothing was compared"):
        check(OUTPUTS, compact=compact, where="name = 'typo'")
    options = {"against": with_element(WEIGHT[2, 3] + 0.01), "expect": "error_ratio < 2", "compact": compact}
    check(with_element(WEIGHT[2, 3] - 0.015), **options)
    with pytest.raises(AssertionError, match="error_ratio = 3"):
        check(with_element(WEIGHT[2, 3] + 0.03), **options)


@pytest.mark.parametrize(
    ("recorded", "obtained"),
    [
        ("f8", "f4"),
        ("f4", ml_dtypes.bfloat16),
        ("f2", ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, "f2"),
        ("c8", "f8"),
        ("f4", "i8"),
        ("i8", "i4"),
        ("u1", "?"),
    ],
)
def test_a_narrower_type_fails_unless_a_tolerance_is_given(compact, recorded, obtained):
    check({"w": np.ones(4, recorded), "b": WEIGHT}, update=True, compact=compact)
    narrowed = {"w": np.ones(4, obtained), "b": WEIGHT}
    for expect in (None, "status != 'differs'"):
        with pytest.raises(AssertionError, match=rf"narrower: 'w \(\w+ → {np.dtype(obtained).name}\)'"):
            check(narrowed, compact=compact, expect=expect)
    check(narrowed, compact=compact, expect="rel_l2 < 1e-2")
    check(narrowed, compact=compact, where="name = 'b'")
    if not compact:
        check(narrowed, rtol=1e-2)
    check(narrowed, update=True, compact=compact)
    check(narrowed, compact=compact)


def test_a_wider_type_is_held_to_the_tolerance_of_the_baseline(compact):
    check(WEIGHT.astype("f2"), update=True, compact=compact)
    check(WEIGHT, compact=compact)
    with pytest.raises(AssertionError, match="1 differs"):
        check(WEIGHT * 1.01, compact=compact)


def test_allow_accepts_what_it_names(compact):
    check(OUTPUTS, update=True, compact=compact)
    changed = {"w": WEIGHT, "more": WEIGHT}
    check(changed, compact=compact, allow=["missing like 'b'", "extra"])
    with pytest.raises(AssertionError, match="1 missing"):
        check(changed, compact=compact, allow="missing like 'c', extra")


@pytest.mark.parametrize("name", ["text", "description", "metadata.path"])
def test_text_that_changes_fails_unless_it_is_allowed(compact, name):
    check(OUTPUTS | {name: "a cat"}, update=True, compact=compact)
    check(OUTPUTS | {name: "a cat"}, compact=compact)
    for expect in (None, "rel_l2 < 1"):
        with pytest.raises(AssertionError, match="'a cat' against 'a dog'"):
            check(OUTPUTS | {name: "a dog"}, compact=compact, expect=expect)
    for changed in (OUTPUTS, OUTPUTS | {name: "a cat", "more": "text"}):
        with pytest.raises(AssertionError, match="1 setting differs"):
            check(changed, compact=compact)
    check(OUTPUTS | {name: "a dog"}, update=True, compact=compact, allow=f"value like '{name}'")
    assert b"a cat" in BASELINE.read_bytes()
    check(OUTPUTS | {name: "a dog"}, update=True, compact=compact)
    assert b"a dog" in BASELINE.read_bytes()


def test_the_config_of_a_folder_is_held_to_its_baseline(compact):
    Path("model").mkdir()
    safetensors.numpy.save_file({"w": WEIGHT}, "model/model.safetensors")
    Path("model/config.json").write_text('{"hidden_act": "gelu", "transformers_version": "4.1.0"}')
    check("model", update=True, compact=compact)
    Path("model/config.json").write_text('{"hidden_act": "gelu", "transformers_version": "4.2.0"}')
    check("model", compact=compact)
    Path("model/config.json").write_text('{"hidden_act": "relu", "transformers_version": "4.1.0"}')
    with pytest.raises(AssertionError, match="'gelu' against 'relu'"):
        check("model", compact=compact)


def test_each_step_of_a_series_is_checked(compact):
    for step in (1, 2):
        safetensors.numpy.save_file({"w": WEIGHT * step}, f"{step}.safetensors")
    check("{step}.safetensors", update=True, compact=compact)
    safetensors.numpy.save_file({"w": WEIGHT}, "2.safetensors")
    with pytest.raises(AssertionError, match=r"w \[step=2\] +differs"):
        check("{step}.safetensors", compact=compact)


def test_a_baseline_that_cannot_be_used_says_why(compact):
    check(OUTPUTS, update=True, compact=not compact)
    causes = {
        BASELINE.read_bytes(): f"recorded with compact={not compact}",
        BASELINE.read_bytes().replace(b'format\\":1', b'format\\":2'): "a later release",
        b"version https://git-lfs.github.com/spec/v1\n": "git lfs pull",
        b"": "it is empty",
    }
    for content, cause in causes.items():
        BASELINE.write_bytes(content)
        with pytest.raises(AssertionError, match=cause):
            check(OUTPUTS, compact=compact)
    check(OUTPUTS, update=True, compact=compact)
    check(OUTPUTS, compact=compact)


def test_a_mistake_in_the_call_records_nothing(compact):
    mistakes = [{"expect": "rel_12 < 1"}, {"a_tol": 1}, *[{"expect": "max_abs < 1"}, {"atol": 1}] * compact]
    for options in mistakes:
        with pytest.raises(TensorQLError):
            check(OUTPUTS, update=True, compact=compact, **options)
    assert not BASELINE.exists()
