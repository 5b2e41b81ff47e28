"""Every kernel against numpy, its oracle: from files and from memory, masked, tiled and through views."""

import gc
import os
import platform
from itertools import permutations
from math import isclose, isnan

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorql as tql
from tensorql.aggregations.aggregation import RowAggregation
from tensorql.aggregations.rowwise import Rowwise
from tensorql.aggregations.summary import FIELDS, summarise
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import DTYPES, dtype_named
from tensorql.execution.scan import stage
from tensorql.execution.scan.tiles import TileSpan
from tensorql.io.block_reader import BlockReader
from tensorql.jit import program, routine
from tensorql.jit.policy import decodable
from tensorql.jit.transpose import flattened_by_kernel

BF16 = ml_dtypes.bfloat16
EVERY_METRIC = """select *, max_row_rel_l2, kl, top1, quantile_abs(0.3), quantile_abs(0.99),
    act_quantile(0.2), act_quantile(0.7), act_range_pct(-1, 2), act_std, act_kurtosis, act_min,
    act_n_neg, act_n_zero, act_n_nan, act_n_neginf"""
OF_SUMS = {
    "mean_abs",
    "rmse",
    "rel_l2",
    "sqnr",
    "rel_rms",
    "nmse",
    "psnr",
    "cosine",
    "update_ratio",
    "pearson",
}
SHAPES = {"one": (1,), "odd": (3, 7), "conv": (5, 4, 3, 3), "rows": (3, 50, 1001), "long": (2, BLOCK + 11)}


def heavy(*values):
    """Each pair of types, and each rule, has every kernel compiled anew."""
    return pytest.param(*values, marks=pytest.mark.heavy)


def random_pair(ref_dtype, act_dtype, shapes=SHAPES):
    random, ref, act = np.random.default_rng(0), {}, {}
    for name, shape in shapes.items():
        values = random.normal(0, 9, shape)
        ref[name] = values.astype(ref_dtype)
        act[name] = (values + random.normal(size=shape) * (random.random(shape) < 0.7)).astype(act_dtype)
    return ref, act


def saved(ref, act, prefix=""):
    save_file(ref, f"{prefix}ref.safetensors")
    save_file(act, f"{prefix}act.safetensors")
    return f"{prefix}ref.safetensors", f"{prefix}act.safetensors"


def rows(kernel, script, ref, act):
    results = tql.connect().execute(f"set kernel = {kernel}; {script}", r=ref, a=act)[1:]
    return [row for result in results for row in result.rows]


def assert_agree(script, ref, act, in_float32=False):
    """With `in_float32`, the columns that come from sums in that type have its own stated bound."""
    by_kernels, by_numpy = (rows(kernel, script, ref, act) for kernel in ("compiled", "numpy"))
    assert len(by_kernels) == len(by_numpy) > 0
    for found, wanted in zip(by_kernels, by_numpy):
        for column, value in wanted.items():
            if isinstance(value, float):
                bound = 1e-6 if in_float32 and column in OF_SUMS else 1e-10
                assert isclose(found[column], value, rel_tol=bound, abs_tol=1e-13) or (
                    isnan(value) and isnan(found[column])
                ), (column, found)
            else:
                assert found[column] == value, (column, found)
    return by_kernels


@pytest.mark.parametrize(
    "dtypes", [(BF16, BF16), heavy((np.float64, np.float32)), heavy((np.int64, np.int16))], ids=str
)
def test_every_metric_and_picture(dtypes):
    ref, act = random_pair(*dtypes)
    script = f"diff $r $a {EVERY_METRIC}; hist $r $a; hist $a with bins=7; heatmap $r $a with bins=6"
    script += "; worst $r $a limit 40"
    from_files = assert_agree(script, *saved(ref, act), in_float32=dtypes[0] is BF16)
    in_memory = rows("compiled", script, *(dict(sorted(side.items())) for side in (ref, act)))
    assert sorted(map(repr, from_files)) == sorted(map(repr, in_memory))


@pytest.mark.parametrize(
    "dtype, options",
    [(BF16, "equal_nan=true"), heavy(BF16, "finite_only=true"), heavy(np.float64, "equal_nan=true")],
)
def test_nan_inf_and_values_beyond_the_kernels(dtype, options):
    ref, act = random_pair(dtype, dtype if dtype is BF16 else np.float32)
    for name, value in (("odd", np.nan), ("rows", -np.inf), ("long", np.inf)):
        ref[name].flat[-1] = act[name].flat[-1] = value
    ref["long"][0, 5:99] = act["long"][0, 5:99] = -np.inf
    ref["conv"].flat[9] = np.nan
    ref["rows"].flat[5] = 1e-200
    script = f"diff $r $a with {options} {EVERY_METRIC}; hist $r $a; hist $r; heatmap $r $a with bins=3"
    script += "; worst $r $a"
    statuses = {
        row["name"]: row.get("status") for row in assert_agree(script, *saved(ref, act), dtype is BF16)[:5]
    }
    assert (statuses["conv"] == "nonfinite") == (options == "equal_nan=true")


@pytest.mark.parametrize("axes", ["", "per axis 0", heavy("per axis 1"), heavy("per axis 2")])
def test_masks_and_axes(axes):
    ref, act = random_pair(BF16, BF16, {"small": (2, 37, 5), "large": (3, 37, 1300)})
    ref["mask"] = act["mask"] = (np.arange(37) % 5 > 1).astype(BF16)
    act["large"][1, 0, 3] = act["small"][0, 5, 4] = np.nan  # Both are masked.
    found = assert_agree(f"diff $r $a with mask='mask' {axes} {EVERY_METRIC}", ref, act, in_float32=True)
    assert "nonfinite" not in {row["status"] for row in found}


@pytest.mark.parametrize("axes", ["0", "0, 1", "-1"])
def test_axes_of_files(axes):
    files = saved(*random_pair(BF16, BF16, {"rows": (3, 9, 70), "long": (2, 1100, 130)}))
    assert_agree(
        f"diff $r $a per axis {axes} select index, rmse, worst_index, max_row_rel_l2", *files, in_float32=True
    )


def test_columns_in_several_panels_and_bands(monkeypatch):
    ref, act = random_pair(BF16, BF16, {"w": (70, 520)})
    script = "diff $r $a per axis -1 select status, max_abs, rmse, worst_index, ref_value"
    assert_agree(script, ref, act, in_float32=True)
    monkeypatch.delattr(TileSpan, "reduce_tiles")
    assert len(rows("compiled", script, ref, act)) == 520


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (np.float32, np.int8)], ids=str)
def test_columns_are_gathered_without_transposing(dtypes, monkeypatch):
    monkeypatch.setattr(stage, "TASK_ELEMENTS", 40 * 24)
    ref, act = random_pair(*dtypes, {"w": (3, 70, 24), "same": (100, 8), "broken": (200, 24)})
    act["same"] = ref["same"].astype(dtypes[1])
    ref["broken"][130, 5] = np.nan
    script = "diff $r $a per axis -1 select name, status, max_abs, mean_abs, cosine, worst_index, act_value"
    assert_agree(script, *saved(ref, act), in_float32=dtypes[0] is BF16)
    monkeypatch.delattr(TileSpan, "reduce_tiles")
    assert len(rows("compiled", f"{script} where name != 'broken'", ref, act)) == 32


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8", "c16"])
def test_the_compiled_transposition(dtype):
    values = np.random.default_rng(0).integers(0, 250, (3, 45, 2, 67)).astype(dtype)
    for order in permutations(range(4)):
        for array in (values.transpose(order), values[:, 5:, ::-1, :40].transpose(order)):
            np.testing.assert_array_equal(flattened_by_kernel(array), array.reshape(-1))


@pytest.mark.parametrize("errors", [np.arange(1, BLOCK + 999), np.ones(BLOCK + 999), np.arange(3000) == 1024])
def test_worst_on_a_ramp_a_plateau_and_a_lone_error(errors):
    act = {"b": errors.astype("f4"), "a": errors.astype("f4"), "c": errors[::-1].astype("f4")}
    ref = {name: np.zeros_like(values) for name, values in act.items()}
    assert_agree("worst $r $a limit 200; worst $r $a having name != 'b'", ref, act)


def test_tiles_that_cut_across_rows():
    ref, act = random_pair(BF16, BF16, {"w": (1100, 1030)})
    act["w"] = np.asfortranarray(act["w"])
    assert_agree(
        "diff $r $a select max_row_rel_l2, kl, top1, worst_index; heatmap $r $a with bins=5; worst $r $a",
        ref,
        act,
    )


@pytest.mark.parametrize("view", ["x * 2", "(1 - x) / 3 + x * x", "cast(x, 'float64') * 0.1", "1 / (x - x)"])
def test_arithmetic_views_give_the_bits_of_numpy(view):
    files = saved(*random_pair(BF16, BF16))
    columns = "select status, max_abs, n_diff, worst_index, act_value, act_max"
    script = f"diff $r ($a | map '*' to {view}) {columns}"
    assert repr(rows("compiled", script, *files)) == repr(rows("numpy", script, *files))


def test_an_overflow_in_a_view_is_still_an_error():
    ref, act = random_pair(BF16, BF16)
    act["long"][1, 77] = 3e38
    with pytest.raises(tql.TensorQLError, match="does not fit in float32"):
        rows("compiled", "diff $r ($a | map '*' to x * 2)", *saved(ref, act))


def test_local_files_are_neither_read_nor_reduced_by_python_even_with_masked_logits(monkeypatch):
    ref, act = random_pair(BF16, BF16)
    finite = saved(ref, act, "finite.")
    ref["rows"][..., 900:] = act["rows"][..., 900:] = -np.inf
    files = saved(ref, act)
    monkeypatch.delattr(BlockReader, "read")
    monkeypatch.delattr(RowAggregation, "reduce")
    monkeypatch.delattr(Rowwise, "reduce")
    found = rows("compiled", "diff $r $a select *, kl, top1, act_n_inf", *files)
    found += rows("compiled", "diff $r ($a | map '*' to x * 2)", *finite)
    assert len(found) == 2 * len(SHAPES)


@pytest.mark.parametrize("change", ["truncated", "rewritten"])
def test_a_file_that_changes_under_the_compiled_loop_is_an_error(monkeypatch, change):
    files, run = saved(*random_pair(BF16, BF16)), program.run

    def change_then_run(*arguments):
        os.truncate(files[1], 1000) if change == "truncated" else os.utime(files[1], ns=(1, 1))
        return run(*arguments)

    monkeypatch.setattr(program, "run", change_then_run)
    with pytest.raises(tql.TensorQLError, match="changed while it was being read"):
        rows("compiled", "diff $r $a", *files)


def test_a_routine_outlives_the_function_that_wrote_it():
    calls = program.calls(routine.routine(lambda arguments: arguments.integer() == 7)(), np.arange(9))
    gc.collect()
    assert program.run(calls) == 7


def assert_decodes_every_code(dtype):
    codes = np.arange(1 << dtype.bits, dtype=f"u{dtype.itemsize}").view(dtype.storage)
    found, wanted = (summarise(codes, dtype, np.arange(len(codes)), compiled) for compiled in (True, False))
    columns = [at for at, name in enumerate(FIELDS) if name not in ("shift", "offset")]
    np.testing.assert_array_equal(found[:, columns], wanted[:, columns])


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.inexact and d.bits <= 16 and decodable(d)], ids=str)
def test_every_code_of_a_small_float(dtype):
    assert_decodes_every_code(dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for the first x86-64 CPUs")
def test_a_cpu_without_f16c_avx_or_fma(monkeypatch):
    monkeypatch.setattr(routine, "host", lambda: ("x86-64", ""))
    assert_decodes_every_code(dtype_named("float16"))
    assert_decodes_every_code(dtype_named("float8_e4m3fn"))
    files = saved(*random_pair(np.float16, np.float16))
    assert_agree("diff $r $a select max_abs, rmse, kl", *files, in_float32=True)
