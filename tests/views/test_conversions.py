"""`split`, `unstack`, `stack`, `sort` and picked tensors, and the conversions that they are for."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.views import ar, arrays_of, snapshot_of, view

import tensorql as tql
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import FLOAT32, UNKNOWN
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Undecodable
from tensorql.formats.source import open_source

RNG = np.random.default_rng(0)


def passes(ref, act, steps, gate="bitwise"):
    return tql.connect().query(f"diff $ref ($act | {steps}) expect {gate}", ref=ref, act=act).passed


def test_a_batch_norm_is_folded_in_three_steps():
    """The folded layer must give the outputs of the two layers that it replaces."""
    model = {}
    for block in ("a", "b.0"):
        model[f"{block}.conv.weight"] = RNG.standard_normal((6, 4, 3, 3))
        model |= {f"{block}.bn.{part}": RNG.random(6) for part in ("weight", "bias", "mean", "var")}
    scale = "tensor('*.bn.weight') / sqrt(tensor('*.bn.var') + 1e-5)"
    folded = arrays_of(
        view(
            model,
            f"""map '*.conv.weight' to x * reshape({scale}, [-1, 1, 1, 1])
            | derive '*.conv.bias' from tensor('*.bn.bias') - tensor('*.bn.mean') * {scale}
            | skip '*.bn.*'""",
        )
    )
    assert len(folded) == 4
    patch = RNG.standard_normal((4, 3, 3))
    for block in ("a", "b.0"):
        gain, bias, mean, var = (model[f"{block}.bn.{part}"] for part in ("weight", "bias", "mean", "var"))
        convolved = np.tensordot(model[f"{block}.conv.weight"], patch, 3)
        got = np.tensordot(folded[f"{block}.conv.weight"], patch, 3) + folded[f"{block}.conv.bias"]
        np.testing.assert_allclose(got, (convolved - mean) / np.sqrt(var + 1e-5) * gain + bias, 1e-12)


def test_qkv_by_group_is_split_in_one_step():
    ref, fused = {}, {}
    for layer in range(3):
        q, k, v = (RNG.standard_normal((3, rows, 5), np.float32) for rows in (12, 4, 4))
        ref |= {f"h.{layer}.{name}": part.reshape(-1, 5) for name, part in zip("qkv", (q, k, v))}
        fused[f"h.{layer}.qkv"] = np.concatenate([q, k, v], 1).reshape(-1, 5)
    step = "split '*.qkv' into '*.q', '*.k', '*.v' sizes [36, 12, 12] {} axis 0"
    assert passes(ref, fused, step.format("groups 3"))
    assert not passes(ref, fused, step.format(""))


def test_30_layers_are_stacked_or_unstacked_in_one_step(tmp_path):
    stacked = {f"blocks/{part}": RNG.standard_normal((30, 4, 6), np.float32) for part in ("q", "mlp/up")}
    layers = {f"blk{at}/{name[7:]}": whole[at] for name, whole in stacked.items() for at in range(30)}
    save_file(stacked, path := tmp_path / "stacked.safetensors")
    assert passes(layers, path, unstack := "unstack 'blocks/*' to 'blk{n}/*' axis 0")
    assert passes(path, dict(sorted(layers.items())), "stack 'blk{n}/*' to 'blocks/*' axis 0")
    assert NULL not in view(open_source(path), unstack).extents.blob  # Scans read them as plain bytes.


def test_sort_pairs_point_sets_and_keeps_rows_together():
    coords = np.unique(RNG.integers(60, size=(100_000, 3), dtype=np.int32), axis=0)
    feats, order = RNG.random((len(coords), 4), np.float32), RNG.permutation(len(coords))
    ref, step = {"coords": coords, "feats": feats}, "sort 'coords', 'feats' by 'coords'"
    assert passes(ref, {"coords": coords[order], "feats": feats[order]}, step)
    assert not passes(ref, {"coords": coords[order], "feats": feats[order[::-1]]}, step)


def test_steps_work_within_each_coordinate_of_a_series():
    pairs = [(name, ar(2, 2) * sign) for sign in (1, -1) for name in ("w", "key")]
    for key, column in [("step", [3, 3, 9, 9]), ("rank", [0, 0, 1, 1]), ("run", ["b", "b", "a", "a"])]:
        source = replace(snapshot_of(pairs, **{key: column}), plain_values={"lr": 1}, unread={"f": "why"})
        result = view(
            source,
            """sort 'w' by 'key' | skip 'key' | split 'w' into 'l', 'r' axis 1
            | unstack '*' to '*.{i}' axis 0 | stack 'r.{i}' to 'r' axis -1 | skip 'l.1'""",
        )
        order = result.catalog.default_order
        assert result.catalog.column(key)[order].tolist() == column
        arrays = [array.tolist() for array in arrays_of(result.take(order)).values()]
        assert arrays == [[0], [[1, 3]], [-2], [[-3, -1]]]
        assert (result.plain_values, result.unread, result.warnings) == ({"lr": 1}, {"f": "why"}, ())


def test_parts_keep_their_place_in_execution_order():
    source = snapshot_of({"z": ar(2), "qk": ar(2), "a": ar(2)}, seq=[0, 1, 2])
    catalog = view(source, "split 'qk' into 'q', 'k' axis 0").catalog
    assert catalog.name[catalog.default_order].tolist() == ["z", "q", "k", "a"]


@pytest.mark.parametrize("broken", [Undecodable(FLOAT32, (2, 2), "bad"), Undecodable(UNKNOWN, (), "bad")])
@pytest.mark.parametrize(
    "step",
    [
        "split 'w.0' into 'a', 'b' axis 0",
        "unstack 'w.0' to 'a.{n}' axis 0",
        "stack 'w.{n}' to 'a' axis 0",
        "sort 'w.1' by 'w.0' | skip 'w.0'",
        "map 'w.0' to softmax(pad(where(x > 0, x, 1), 1))",
        "map 'w.1' to take(x, cast(tensor('w.0'), 'i32')) | skip 'w.0'",
    ],
)
def test_what_is_made_from_an_unreadable_tensor_is_unreadable(step, broken):
    catalog = view({"w.0": broken, "w.1": ar(2, 2)}, step).catalog
    untouched = (catalog.name == "w.1") & ("skip" not in step)
    assert set(catalog.column("problem")[~untouched]) == {"bad"}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("split 'w.0' into 'a', 'b', 'c' axis 0", "for 'w.0': an axis of 4 does not divide into 3"),
        ("split 'w.0' into 'a', 'b' sizes [1, 2] axis 0", "do not add up to the axis's 4"),
        ("split 'w.0' into 'a', 'b' sizes [5, -1] axis 0", "do not add up"),
        ("split 'w.0' into 'a', 'b' sizes [4] axis 0", "1 size for 2 parts"),
        ("split 'w.0' into 'a', 'b' sizes [1, 3] groups 2 axis 0", "equal share in each of 2 groups"),
        ("split 'w.0' into 'a', 'b' groups 0 axis 0", "at least 1"),
        ("split 'w.0' into 'a', 'a' axis 0", "two tensors would be named 'a'"),
        ("split 'w.0' into 'a', 'w.1' axis 0", "two tensors would be named 'w.1'"),
        ("unstack 'w.0' to 'w.{n}' axis 0", "two tensors would be named 'w.1'"),
        ("unstack 'w.0' to 'a' axis 0", "exactly one placeholder"),
        ("unstack 'w.0' to 'a.{n}' axis 2", "no axis 2"),
        ("unstack 'w.0' to 'a.{n}' axis 1", "nothing would be left"),
        ("stack 'w.{n}' to 'a' axis 0", "no tensor has {n} = 2, between 'w.1' and 'w.3'"),
        ("stack '*.{n}' to 'a' axis 0", "'w.0' and 'v.0' would both be index 0"),
        ("skip 'w.3' | stack 'w.{n}' to 'a' axis 0", "cannot stack [4, 0] and [3]"),
        ("stack 'v.{n}' to 'w.1' axis 0", "two tensors would be named 'w.1'"),
        ("sort 'w.0' by 'w.1'", "the same number of rows"),
        ("sort 'w.0' by 'w.2'", "there is no tensor 'w.2'"),
    ],
)
def test_mistakes_are_explained(step, message):
    with pytest.raises(TensorQLError) as caught:
        view({"w.0": ar(4, 0), "w.1": ar(3), "w.3": ar(3), "v.0": ar(3)}, step)
    assert message in str(caught.value)


def test_a_match_with_no_number_stays_beside_the_stack():
    result = view(dict.fromkeys(["w.0", "w.final"], ar(2)), "stack '*.{n}' to '*' axis 0")
    assert "{n} is not a number: 'w.final'" in result.warnings[0]
    assert list(result.catalog.name) == ["w.final", "w"]


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("abs(x)", np.int8([-128]), np.int64([128])),
        ("abs(x)", np.complex64([3 + 4j]), np.float32([5])),
        ("maximum(x, 0)", np.array([-1, 2], ml_dtypes.bfloat16), np.array([0, 2], ml_dtypes.bfloat16)),
        ("minimum(x, 0.1)", np.float16([1]), np.float32([0.1])),
        ("maximum(x, 1)", np.uint64([2**64 - 1]), np.uint64([2**64 - 1])),
        ("where(x = 1, x, -inf)", np.float16([1, 2]), np.float16([1, -np.inf])),
        ("pad(x, [1, 0], constant_values=-1)", np.uint8([7]), np.int64([-1, 7])),
        ("pad(x, [1, 0])", np.bool_([True]), np.bool_([False, True])),
        ("sum(x, keepdims=true)", np.float16([60000, 60000]), np.float32([120000])),
        ("softmax(x)", np.float32([1e30, -np.inf, 1e30]), np.float32([0.5, 0, 0.5])),
        ("softmax(x)", np.float32([np.nan, 1]), np.float32([np.nan, np.nan])),
        ("log_softmax(x)", np.float32([0, -1000]), np.float32([0, -1000])),
        ("x / sqrt(4)", np.float32([3]), np.float32([1.5])),
        ("unpack(x, order=[0, 4, 1, 5, 2, 6, 3, 7])", np.int32([0x75316420]), ar(8, dtype=np.uint8)),
    ],
)
def test_values_and_types_at_the_edges(text, values, expected):
    np.testing.assert_array_equal(
        arrays_of(view({"w": values}, f"map 'w' to {text}"))["w"], expected, strict=True
    )


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        ("exp(x)", np.float32([100]), "does not fit in float32"),
        ("sum(x)", np.int64([2**62] * 4), "does not fit in int64"),
        ("abs(x)", np.int64([-(2**63)]), "does not fit in int64"),
        ("take(x, x)", np.uint64([2**64 - 1]), "is outside an axis of size 1"),
        ("max(x)", np.complex64([1]), "no order"),
    ],
)
def test_values_that_have_no_result_are_errors(text, values, message):
    with pytest.raises(TensorQLError, match=message):
        arrays_of(view({"w": values}, f"map 'w' to {text}"))


def test_picked_tensors_pair_whatever_their_names():
    w = RNG.standard_normal((8, 8), np.float32)
    db, sides = tql.connect(), {"r": {"a": w, "b": w * 3}, "c": {"a": w * 3, "b": w.T, "{n}*": w}}
    assert db.query("diff $r['a'] $c['{n}*'] against $c['b'] expect bitwise", **sides).passed
    assert db.query("diff $r['a'] ($c['b'] | map '*' to transpose(x)) expect bitwise", **sides).passed
    assert [row["name"] for row in db.query("diff $r['a'] $c['b']", **sides).rows] == ["a"]
    for verb in ("worst", "hist", "heatmap"):
        picked = db.query(f"{verb} $r['a'] $c['b']", **sides)
        assert picked.rows == db.query(f"{verb} $r $c", r={"a": w}, c={"a": w.T}).rows
    fix = db.query("why $r['a'] $c['b']", **sides).summary["fix"]
    assert db.query(f"diff $r['a'] ($c['b'] | {fix.lstrip('| ')}) expect bitwise", **sides).passed
    assert not db.query("diff $r['a'] ($c | keep '{{}n}{*}') expect bitwise", **sides).passed
    with pytest.raises(TensorQLError, match="there is no tensor 'z'"):
        db.query("diff $r['z'] $c['b']", **sides)
