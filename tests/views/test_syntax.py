"""The words of steps are keywords only where a step can have them."""

import pytest

from tensorql.core.errors import TensorQLError
from tensorql.language import ast
from tensorql.language.completion import expected
from tensorql.language.parser import parse
from tensorql.language.unparse import unparse_source


@pytest.mark.parametrize(
    "text",
    [
        "(a | split '*.qkv' into '*.q', '*.k' axis -1)",
        "(a | split $p into 'q', 'k' sizes [4, 2 * 3] groups $g axis 0)",
        "(a | split 'w' into 'q', 'k' sizes $sizes axis 0)",
        "(a | unstack 'w' to 'w.{n}' axis 0 | stack 'w.{n}' to 'w' axis 1 | dequantize)",
        "(a | sort 'boxes', 'labels' by 'scores')",
        "(a | map '*' to where(x > 0, x, unpack(x, order = [1, 0])))",
        "(a | merge 'adapter/' | merge $other)",
        "a[step=1]['it''s']",
        "'a.npz'[$name][rank=0]",
    ],
)
def test_a_view_is_written_back_as_it_was_read(text):
    assert unparse_source(parse(f"list {text}")[0].snapshots[0]) == text


@pytest.mark.parametrize(
    "word", ["split", "sort", "stack", "unstack", "dequantize", "merge", "sizes", "groups"]
)
def test_the_words_of_steps_are_still_names(word):
    for first in ("'a.npz'", "$a", "a", word, "(a | dequantize)", "a['w']"):
        (statement,) = parse(f"diff {first} {word} where ({word} > 1) select {word} as {word}")
        assert statement.snapshots[1] == statement.clauses.where.left == ast.Name(word)
        assert statement.clauses.select == (ast.Selection(ast.Name(word), word),)


@pytest.mark.parametrize("options", ["size [1, 2]", "groups 2 groups 2"])
def test_split_names_its_options(options):
    with pytest.raises(TensorQLError, match="takes sizes"):
        parse(f"list (a | split 'w' into 'q', 'k' {options} axis 0)")


def test_steps_are_completed():
    assert {"split", "stack", "unstack", "sort", "dequantize", "merge"} <= set(
        expected("list (a | ").keywords
    )
    assert expected("let b = a | split 'w' into 'q', 'k' ").role == "split option"
    assert expected("let b = a | split 'w' into 'q', 'k' axis 0 | map '*' to ").role == "function"
    assert expected("diff a['").role == "tensor"
    assert expected("let b = a | merge '").role == "path"


@pytest.mark.parametrize("step", ["merge lora", "merge('lora')", "merge with 'lora'", "merge_lora 'lora'"])
def test_other_spellings_of_merge_get_a_hint(step):
    with pytest.raises(TensorQLError) as caught:
        parse(f"list (a | {step})")
    assert "try: list (a | merge 'lora')" in caught.value.hints
