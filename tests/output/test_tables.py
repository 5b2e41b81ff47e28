import random

import numpy as np
import pytest
from rich.cells import cell_len
from rich.text import Text
from support.answers import HEATMAP, HISTOGRAM, HOSTILE_NAMES, diff_answer

from tensorql.answer.answer import Answer, Histogram
from tensorql.answer.cells import exact, similarity
from tensorql.answer.summary import AnswerSummary, Diagnosis, Peeked
from tensorql.language.parser import parse
from tensorql.output.formats import render
from tensorql.output.summary import verdict
from tensorql.output.text.names import shortened

LONG_NAMES = [
    f"base_model.model.language_model.layers.{layer}.self_attn.{part}_proj.weight"
    for layer in range(12)
    for part in "qkv"
]


def test_a_piped_table_is_pinned():
    assert render(diff_answer(["a", "slat.feats"], [None, 0.25], gate=True, label="port"), "table") == (
        "name        status     dtype     shape       max_abs  mean_abs  rmse  rel_l2    cosine\n"
        "──────────  ─────────  ────────  ──────────  ───────  ────────  ────  ──────  ────────\n"
        "a           nonfinite  bfloat16  [576,1536]        -         -     -       -         -\n"
        "slat.feats  differs    bfloat16  [576,1536]     0.25      0.25  0.25    0.25  0.750000\n"
        "2 tensors · 1 nonfinite · 1 differs\n"
        "FAIL  port: 2 of 2 rows failed\n"
        "      worst is a: max_abs is None; at [1,2] ref 1, act 1.25"
    )


def test_nothing_is_shortened_when_piped():
    text = render(diff_answer(LONG_NAMES), "table")
    assert all(name in text for name in LONG_NAMES)
    assert "…" not in text


@pytest.mark.parametrize("width", [30, 40, 60, 80, 120])
@pytest.mark.parametrize("names", [LONG_NAMES, HOSTILE_NAMES, ["权" * 90, "x" * 300]])
def test_tables_fit_the_terminal(width, names):
    answer = diff_answer(names, gate=True)
    plain = render(answer, "table", width)
    assert max(map(cell_len, plain.splitlines())) <= width
    assert Text.from_ansi(render(answer, "table", width, color=True)).plain.split() == plain.split()


def test_a_narrow_table_keeps_what_the_query_names_and_says_what_it_hides():
    answer = diff_answer(LONG_NAMES, text="diff ref act having rmse > 0")
    header, *lines = render(answer, "table", 80).splitlines()
    assert {"name", "status", "rmse", "max_abs"} <= set(header.split())
    assert any(line.startswith("too narrow for dtype, shape, mean_abs") for line in lines)


def test_a_narrow_table_never_hides_a_count_of_infinities():
    table = {"name": LONG_NAMES[:1], "min": [0.123456], "max": [0.654321], "n_nan": [0], "n_inf": [1]}
    assert render(Answer("stats", table), "table", 36).split()[:3] == ["name", "min", "n_inf"]


def test_short_names_keep_the_layer_and_the_part():
    assert shortened(LONG_NAMES, 24)[31] == "…10…k_proj.weight"
    assert shortened(["a.b"], 24) == ["a.b"]


@pytest.mark.parametrize("seed", range(20))
def test_names_that_differ_in_one_place_stay_distinct(seed):
    rng = random.Random(seed)
    stem = "".join(rng.choices("abcdefgh_._/", k=120))
    at = rng.randrange(len(stem))
    short = shortened([stem[:at] + letter + stem[at:] for letter in "XYZ"], 20)
    assert len(set(short)) == 3
    assert max(map(len, short)) <= 20


def test_prose_wraps_and_loses_no_word():
    words = "the worst relative error of any row along the last axis".split()  # noqa: SIM905
    lines = render(
        Answer("show", {"metric": ["m"], "description": [" ".join(words)]}), "table", 30
    ).splitlines()
    assert " ".join(lines[2:-1]).split() == ["m", *words]


def test_no_name_reaches_the_terminal_as_a_control():
    text = render(diff_answer(HOSTILE_NAMES, gate=True, label="\x1b[2J"), "table")
    assert text.replace("\n", "").isprintable()


def test_numbers_never_look_better_than_they_are():
    assert similarity(1 - 1e-12) == ">0.999999"
    assert similarity(1.0) == "1"
    assert exact(float(np.nextafter(np.float32(1), np.float32(2)))) == "1.0000001"
    assert exact(float(np.float32(0.1))) == "0.1"
    assert [exact(x) for x in (0.1 + 0.2, 1e300, float("inf"), float("nan"))] == [
        "0.30000000000000004",
        "1e+300",
        "inf",
        "nan",
    ]


def peek_answer(indexes, shape):
    table = {"name": ["w"] * len(indexes), "index": indexes, "value": [float(i) for i in range(len(indexes))]}
    return Answer("peek", table, AnswerSummary(peeked=Peeked(shape)))


def test_peek_is_drawn_as_an_array_with_its_own_indices():
    indexes = [[row, column, 7] for row in (4, 5) for column in (0, 2, 4)]
    assert render(peek_answer(indexes, [2, 3]), "table").splitlines()[:4] == [
        "w  [2,3]",
        "         0  2  4",
        "[4,:,7]  0  1  2",
        "[5,:,7]  3  4  5",
    ]
    assert render(peek_answer([[3, 1]], []), "table").startswith("w[3,1] = 0\n")


def test_shuffled_values_are_not_drawn_as_an_array():
    assert render(peek_answer([[0, 1], [1, 0], [0, 0], [1, 1]], [2, 2]), "table").startswith(
        "name  index  value"
    )


def test_a_wide_array_goes_on_in_bands():
    lines = render(peek_answer([[i] for i in range(100)], [100]), "table", 40).splitlines()
    assert max(map(len, lines)) <= 40
    values = [word for line in lines if line.startswith("[:]") for word in line.split()[1:]]
    assert values == [str(i) for i in range(100)]


def test_figures_show_outliers_and_nan():
    text = render(Answer("hist", figures=[HISTOGRAM, HEATMAP]), "table", 60)
    assert "w  |error| of 1,001 elements, and 2 NaN or inf" in text
    assert "\n1 to 2      0\n2 to 3      1 ▏\n" in text
    assert "0 │    ░░░░▒▒▒▒│\n1 │!!!!░░░░████│" in text


def test_close_histogram_edges_get_the_digits_that_part_them():
    figure = Histogram("w", "value", [10000.0, 10000.01, 10000.02], [1, 1])
    assert "10000.01 to 10000.02" in render(Answer("hist", figures=[figure]), "table")


def test_why_ends_with_a_statement_that_parses():
    fix = "map 'a|b' to transpose(x) | rename 'it''s' to 'b'"
    summary = AnswerSummary(diagnosis=Diagnosis({}, fix, fix, [], [], ["'r.npz'", "(act | skip 'x')"]))
    text = render(Answer("why", {}, summary, text="why 'r.npz' (act | skip 'x') where ndim=2"), "table")
    assert parse(text.partition("paste:\n")[2]) == parse(
        f"diff 'r.npz' (act | skip 'x' | {fix}) where ndim=2"
    )


def test_the_verdict_fits_a_screen_and_names_every_failed_gate():
    gates = [diff_answer([f"t{i}"], [float(i % 10 == 0)], gate=True, label=f"gate {i}") for i in range(50)]
    lines = verdict(gates, 80).splitlines()
    assert len(lines) <= 24
    assert [line.split(":")[0] for line in lines if line.startswith("FAIL ")] == [
        f"FAIL  gate {i}" for i in range(0, 50, 10)
    ]
    assert lines[-1] == "FAILED: 5 of 50 gates failed"
