from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.views import ar, arrays_of, snapshot_of, view

from tensorql.core.catalog import NULL
from tensorql.core.dtypes import UNKNOWN
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Undecodable
from tensorql.formats.source import open_source
from tensorql.names.patterns import Pattern, escaped


def listed(snapshot):
    return {name: array.tolist() for name, array in arrays_of(snapshot).items()}


@pytest.mark.parametrize(
    ("name", "step", "expected"),
    [
        ("blk.3.attn_q.weight", "'blk.{n}.attn_q.*' to 'layers.{n}.q.*'", "layers.3.q.weight"),
        ("a.1.2", "'a.{i}.{j}' to '{j}.{i}'", "2.1"),
        ("a.1.w", "'a.{n}.*' to 'b.*'", "b.w"),
        ("a.1.w", "'a.{n}.*' to '*-*'", "1-w"),
        ("a.1.1", "'a.{n}.{n}' to 'same'", "same"),
        ("a+b[0]\\%", "'a+b[0]\\%' to '\\1'", "\\1"),
        ("blk12/w", "'blk{n}/w' to 'l.{n}'", "l.12"),
        ("blk12/attn/w", "'blk{n}/*' to '{n}.*'", "12.attn/w"),
        ("h_3_attn_q", "'h_{n}_*' to '{n}.*'", "3.attn_q"),
        ("h_3a_q", "'h_{n}_*' to '{n}.*'", "3a.q"),
        ("a*", "'a{*}' to 'b{*}'", "b*"),
    ],
)
def test_rename(name, step, expected):
    assert list(view({name: ar(1)}, f"rename {step}").catalog.name) == [expected]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("blk.3.4.attn_q.weight", "blk.{n}.attn_q.*"), ("a.1.2", "a.{n}.{n}"), ("submodule.w", "module.*")],
)
def test_what_a_pattern_does_not_match(name, pattern):
    assert Pattern(pattern).match(name) is None


@pytest.mark.parametrize("name", ["a*b", "{n}", "{{n}}", "{*}", "{{}", "{*", "a\nb"])
def test_any_name_can_be_written_as_a_pattern(name):
    pattern = Pattern(escaped(name))
    assert pattern.match(name) == () and pattern.filler(escaped(name))(()) == name


def test_rename_by_node():
    nodes = ["/layer.0/query/MatMul", None]
    result = view(snapshot_of({"onnx::1": ar(1), "onnx::2": ar(1)}, node=nodes), "rename 'onnx::*' by node")
    assert list(result.catalog.name) == ["layer.0.query.MatMul", "onnx::2"]
    assert result.warnings == ("not renamed, for lack of a node: 'onnx::2'",)


def test_keep_and_skip():
    tensors = dict.fromkeys(["a.w", "a.b", "optim.m", "c"], ar(1))
    assert list(view(tensors, "keep 'a.*', 'c' | skip '*.b'").catalog.name) == ["a.w", "c"]


@pytest.mark.parametrize(
    "step",
    [
        "rename 'wieght' to 'w'",
        "skip 'wieght'",
        "map 'wieght' to x",
        "gather 'wieght' axis 0",
        "derive 'w' from tensor('wieght')",
        "keep '*', 'wieght'",
        "split 'wieght' into 'a', 'b' axis 0",
        "unstack 'wieght' to 'w.{n}' axis 0",
        "sort 'wieght' by 'weight'",
        "sort 'weight', 'wieght' by 'weight'",
        "skip 'weight', 'wieght'",
        "rename 'wieght' by node",
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error(step):
    with pytest.raises(TensorQLError, match="'wieght' matches no tensor") as caught:
        view({"weight": ar(1)}, step)
    assert list(caught.value.hints) == ["did you mean 'weight'?"]


def test_the_nearest_name_is_suggested_for_a_pattern_with_wildcards():
    tensors = dict.fromkeys(
        ["embed.weight", "model.layers.0.mlp.bias", "model.layers.0.q_proj.weight"], ar(1)
    )
    with pytest.raises(TensorQLError, match="matches no tensor") as caught:
        view(tensors, "stack '*.{n}.qproj.weight' to '*.q' axis 0")
    assert list(caught.value.hints) == ["the nearest name is 'model.layers.0.q_proj.weight'"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.1", "a.2"], "no tensor has {n} = 0"),
        (["a.0", "a.2"], "no tensor has {n} = 1"),
        (["a.0", "a.1", "b.0"], "the stack 'b' is short"),
        (["a.first"], "nothing is stacked"),
    ],
)
def test_a_stack_that_may_be_short_is_an_error(names, message):
    with pytest.raises(TensorQLError) as caught:
        view(dict.fromkeys(names, ar(1)), "stack '*.{n}' to '*' axis 0")
    assert message in str(caught.value)


def test_map_fills_the_names_of_other_tensors():
    base = snapshot_of({"a.w": ar(2), "b.w": ar(2) + 10})
    tensors = {"a.w": ar(2), "a.s": np.float32([2]), "b.w": ar(2), "b.s": np.float32([3])}
    result = view(
        tensors, "map '*.w' to x * tensor('*.s') + tensor('*.w', snapshot='base') | skip '*.s'", base=base
    )
    assert listed(result) == {"a.w": [0, 3], "b.w": [10, 14]}


def test_derive_keeps_inputs_coordinates_and_execution_order():
    pairs = [("l.0.q", ar(1)), ("l.0.k", ar(1) + 1), ("l.0.q", ar(1) + 2), ("l.0.k", ar(1) + 3)]
    source = snapshot_of(pairs, step=[0, 0, 1, 1], seq=[5, 6, 5, 6])
    result = view(source, "derive 'l.{n}.qk' from concat(tensor('l.{n}.q'), tensor('l.{n}.k'))")
    assert list(listed(result).items())[4:] == [("l.0.qk [step=0]", [0, 1]), ("l.0.qk [step=1]", [2, 3])]
    assert result.catalog.seq.tolist() == [5, 6, 5, 6, 6, 6]


def test_gather_joins_in_rank_order():
    pairs = [("w", ar(1, 2) + 5), ("w", ar(1, 2)), ("norm", ar(1)), ("norm", ar(1))]
    source = snapshot_of(pairs, rank=[1, 0, 1, 0])
    joined = [[0, 1, 5, 6]]
    assert listed(view(source, "keep 'w' | gather 'w' axis 1")) == {"w": joined}
    assert listed(view(source, "gather 'w' axis -1")) == {
        "w [rank=0]": joined,
        "norm [rank=1]": [0],
        "norm [rank=0]": [0],
    }
    assert listed(view(source, "gather 'w' axis 1 | gather '*' axis 0")) == {"w": joined, "norm": [0, 0]}


@pytest.mark.parametrize("before", ["", "keep 'w' | "])
@pytest.mark.parametrize(
    ("ranks", "others", "absent"),
    [([0, 2], [], 1), ([1, 2], [], 0), ([1], [], 0), ([0, 1], [0, 1, 2], 2), ([0, 10**17], [], 1)],
)
def test_gather_needs_every_rank(before, ranks, others, absent):
    pairs = [("w", ar(1))] * len(ranks) + [("norm", ar(1))] * len(others)
    with pytest.raises(TensorQLError, match=f"rank {absent} has no such tensor"):
        view(snapshot_of(pairs, rank=ranks + others), f"{before}gather 'w' axis 0")


def test_runs_may_differ_in_their_ranks_but_steps_may_not():
    pairs = [("w", ar(2)), ("w", ar(1)), ("w", ar(1) + 1)]
    runs = snapshot_of(pairs, rank=[0, 0, 1], run=["a", "b", "b"])
    assert list(listed(view(runs, "gather 'w' axis 0")).values()) == [[0, 1], [0, 1]]
    with pytest.raises(TensorQLError, match="rank 1 has no such tensor"):
        view(snapshot_of(pairs, rank=[0, 0, 1], step=[0, 1, 1]), "gather 'w' axis 0")


def test_untouched_and_renamed_rows_keep_their_byte_ranges(tmp_path):
    save_file({"a": ar(4), "b": ar(4), "c": ar(2, 2)}, tmp_path / "m.safetensors")
    source = open_source(tmp_path / "m.safetensors")
    result = view(source, "rename 'b' to 'd' | map 'c' to transpose(x)")
    assert (result.extents.blob == NULL).tolist() == [False, False, True]
    assert result.extents.offset[:2].tolist() == source.extents.offset[:2].tolist()
    assert result.inputs == source.inputs


def test_identity_covers_the_steps_and_every_input():
    def named(identity):
        return replace(snapshot_of({"w": ar(2)}), identity=identity, inputs=(str(identity),))

    def made(own, base, factor="1"):
        return view(named(own), f"map 'w' to x * {factor} + tensor('w', snapshot='base')", base=named(base))

    views = [made("a", "b"), made("c", "b"), made("a", "c"), made("a", "b", "1.0")]
    assert len({result.identity for result in views}) == 4
    assert made("a", "b").identity == views[0].identity
    assert made("a", None).identity is None
    assert views[0].inputs == ("a", "b")


@pytest.mark.parametrize(
    ("text", "shape"), [("transpose(x) + 1", (3, 2)), ("concat(tensor('ok'), x)", (4, 3)), ("x[7]", (2, 3))]
)
def test_a_view_of_an_undecodable_tensor_is_undecodable(text, shape):
    result = view({"w": Undecodable(UNKNOWN, (2, 3), "no decoder"), "ok": ar(2, 3)}, f"map 'w' to {text}")
    assert result.catalog.column("problem").tolist() == ["no decoder", None]
    assert result.tensor(0) == Undecodable(UNKNOWN, shape, "no decoder")


def test_a_view_may_have_very_many_steps():
    tensors = {f"w{number}": ar(1) for number in range(600)}
    result = view(tensors, " | ".join(f"map '{name}' to x + 1" for name in tensors))
    assert listed(result) == {name: [1] for name in tensors}


@pytest.mark.parametrize(
    ("steps", "message", "underlined"),
    [
        ("rename '*.w' to 'w'", "'a.w' and 'b.w' would both be named 'w'", "rename '*.w' to 'w'"),
        ("rename 'a.w*' to '*'", "empty name", "rename 'a.w*' to '*'"),
        ("rename '*.w' to '{n}'", "does not capture", "rename '*.w' to '{n}'"),
        ("rename 'a.w' to '*'", "more stars", "rename 'a.w' to '*'"),
        ("map '*' to 1 + transpose(x)", "for 'b.w': cannot transpose [4]", "transpose(x)"),
        ("map 'none' to tranpose(x)", "did you mean 'transpose'", "tranpose(x)"),
        ("map '*' to interleave(x)", "write it like interleave(x, heads=8", "interleave(x)"),
        ("map '*' to interleave(x, heads=3)", "not 3 heads", "interleave(x, heads=3)"),
        ("map '*' to y", "tensor('y')", "y"),
        ("map '*' to 1 + 2", "a tensor is needed", "1 + 2"),
        ("map '*' to x > 1", "no meaning", "x > 1"),
        ("map '*' to cast(x, 'bfloat')", "did you mean 'bfloat16'", "'bfloat'"),
        ("map '*' to reshape(x, [5])", "cannot reshape [2, 3] to [5]", "reshape(x, [5])"),
        ("map '*' to permute(x, [0, 0])", "each axis", "permute(x, [0, 0])"),
        ("map '*' to x[2]", "index 2 is outside axis 0", "x[2]"),
        ("map '*' to x[::0]", "step of 0", "x[::0]"),
        ("map '*' to take(x, [2])", "index 2 is outside axis 0", "take(x, [2])"),
        ("map 'a.w' to x + tensor('b.w')", "do not broadcast", "x + tensor('b.w')"),
        ("map '*.w' to tensor('*.v')", "there is no tensor 'a.v'", "map '*.w' to tensor('*.v')"),
        ("derive 'c' from x", "derive has no x", "x"),
        ("derive 'a.w' from tensor('b.w')", "use map", "derive 'a.w' from tensor('b.w')"),
        ("map '*' to max(x, x)", "axis must be a number", "x"),
        ("map '*' to pad(x, -1)", "cannot be negative", "pad(x, -1)"),
        ("map '*' to pad(x, [1, 2, 3])", "do not fit [2, 3]", "pad(x, [1, 2, 3])"),
        ("map '*' to pad(x, 1, mode='mean')", "there are constant, edge", "pad(x, 1, mode='mean')"),
        ("map '*' to flip(x, axis=[0, -2])", "named twice", "flip(x, axis=[0, -2])"),
        ("map '*' to take(x, x)", "must be integers, not float32", "take(x, x)"),
        ("map '*' to unpack(x)", "takes integers", "unpack(x)"),
        ("map '*' to unpack(cast(x, 'i8'), 3)", "do not divide", "unpack(cast(x, 'i8'), 3)"),
        ("map '*' to unpack(cast(x, 'i8'), order=[0, 0])", "once", "unpack(cast(x, 'i8'), order=[0, 0])"),
        ("map '*' to max(x[:0], axis=0)", "is empty", "max(x[:0], axis=0)"),
        ("rename '*' by node", "no tensor that matches has a node", "rename '*' by node"),
        ("gather '*' axis 0", "has no rank", "gather '*' axis 0"),
        (" | ".join(["map '*' to x + x"] * 20), "too many operations", "x + x"),
    ],
)
def test_mistakes_are_explained(steps, message, underlined):
    with pytest.raises(TensorQLError) as caught:
        view({"a.w": ar(2, 3), "b.w": ar(4)}, steps)
    assert message in str(caught.value)
    assert caught.value.span.text == underlined


def test_many_patterns_match_as_one_does():
    """Later patterns go through an index of the names' words, which follows renames."""
    names = [f"blk{layer}/{part}_{at}.w" for layer in (1, 12, 2) for part in ("a", "ab") for at in (1, 11)]
    warm_up = " | ".join(f"rename 'x{at}/*' to 'x{at + 1}/*'" for at in range(12))
    renamed = [f"x12/{name}" for name in names]
    for text in ["*blk1*", "*k1/*", "x12/blk{n}/a_1*", "*b_1.w", "*/a*1.w", "*2/ab_{i}.w", "x12/*"]:
        result = view({f"x0/{name}": ar(1) for name in names}, f"{warm_up} | keep '{text}'")
        assert list(result.catalog.name) == [name for name in renamed if Pattern(text).match(name)]


def test_a_deep_expression_is_read_without_repeating_work():
    assert listed(view({"w": ar(1, 2)}, " | ".join(["map 'w' to flip(x) + 1"] * 40))) == {"w": [[40, 41]]}
