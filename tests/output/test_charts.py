"""Charts show what the query returns, and never hide a broken row."""

from xml.etree import ElementTree

import numpy as np
import pytest

import tensorql as tql
from tensorql.output.charts.svg import to_svg
from tensorql.output.formats import render

STEPS = range(0, 60, 10)
HOSTILE = "<b>&$x_\x1b[2J"


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    """Run b leaves run a after step 20, and has a NaN at step 50."""
    with tql.connect(tmp_path_factory.mktemp("charts") / "store") as db:
        for run in "ab":
            for step in STEPS:
                drift = max(step - 20, 0) / 100 * (run == "b")
                tensors = {f"h.{n}.w": np.full(4, (n + 1) * (1 + drift)) for n in range(11)}
                tensors["h.3.w"][0] *= np.nan if (run, step) == ("b", 50) else 1
                db.execute(f"let `{run}-{step}` = $t", t={**tensors, HOSTILE: np.full(4, 99 * (1 + drift))})
        db.execute("let runs = `{run}-{step}`; let base = `a-0`")
        yield db


def charts(db, text):
    return db.query(text)._answer.charts()


def test_a_line_for_each_run(db):
    (chart,) = charts(db, "diff base runs group by run, step order by step desc")
    assert (chart.x_name, chart.y_name) == ("step", "rel_l2")
    assert [(line.label, line.xs, line.ys) for line in chart.lines] == [
        ("run=a", list(STEPS), [0] * 6),
        ("run=b", list(STEPS), [0, 0, 0, pytest.approx(0.1), pytest.approx(0.2), None]),
    ]


@pytest.mark.parametrize(
    ("text", "x", "ys", "n_lines"),
    [
        ("stats runs group by run, step", "step", ["std", "mean"], 2),
        ("stats runs[run=b] group by step select step as t, l2, absmax as top", "t", ["l2", "top"], 1),
        ("diff runs across step group by run, ref_step, step having max_abs >= 0", "step", ["max_abs"], 2),
        ("diff base runs[step=40] where layer >= 0 group by run, layer", "layer", ["rel_l2"], 2),
        ("diff base runs[step=40] group by run", "run", ["rel_l2"], 1),
        ("diff base `b-40` where layer = 1 per axis 0", "index", ["rel_l2"], 1),
        ("from (diff base runs group by run, step) where run = 'b'", "step", ["rel_l2"], 1),
        ("diff base runs[run=b]", "step", ["rel_l2"], 12),
    ],
)
def test_the_query_decides_the_axes(db, text, x, ys, n_lines):
    result = db.query(text)
    found = result._answer.charts()
    assert [(chart.x_name, chart.y_name, len(chart.lines)) for chart in found] == [
        (x, y, n_lines) for y in ys
    ]
    for chart in found:
        drawn = {row: y for line in chart.lines for row, y in zip(line.rows, line.ys)}
        assert drawn.keys() == set(range(len(result)))
        assert all(y in (None, result.rows[row][chart.y_name]) for row, y in drawn.items())


def test_a_broken_line_is_among_those_named(db):
    for text in ("diff base runs[run=b]", "stats runs[run=b] select name, step, mean"):
        (chart,) = charts(db, text)
        assert (chart.lines[0].label, chart.lines[0].ys[-1]) == ("h.3.w", None)


def test_a_chart_says_what_it_could_not_place(db):
    (chart,) = charts(db, "diff base runs[step=40] group by run, layer")
    assert (len(chart.lines), chart.left_out) == (2, "leaving out 2 rows with no layer (0 broken)")
    assert charts(db, "stats base select name, kurtosis")[0].gap_name == "no value"


def test_plot_draws_with_characters(db):
    drawn = render(db.query("plot diff base runs group by run, step")._answer, "table", width=40)
    lines = drawn.split("\n")
    assert lines[:2] == ["rel_l2 by step", "broken ┤" + " " * 30 + "!"]
    assert lines[2].startswith("   0.2 ┤") and lines[2].index("■") == 8 + 24
    assert lines[12].count("●") == 6 and "● run=a  ■ run=b" in lines
    assert max(map(len, lines)) <= 40


def test_a_table_over_steps_gets_its_chart_only_on_a_terminal(db):
    answer = db.query("diff base runs group by step")._answer
    assert "rel_l2 by step" in render(answer, "table", width=80)
    assert "rel_l2 by step" not in render(answer, "table")


@pytest.mark.parametrize(
    "values", [[0, 0], [1e-320, 1e308], [-1e308, 1e308], [5, 5], [-3, -3], [1, 1 + 2e-16]]
)
def test_any_values_can_be_drawn(values, tmp_path):
    db = tql.connect(tmp_path / "store")
    db.execute("let `s-0` = $a; let `s-1` = $b", a={"w": np.array(values[:1])}, b={"w": np.array(values[1:])})
    result = db.query("plot stats `s-{step}` select step, max")
    assert str(result).count("●") == 2
    assert len(ElementTree.fromstring(to_svg(result._answer.charts()[0])).findall("circle")) == 2


def test_pictures_and_the_report_hold_the_lines_and_names_stay_text(db, tmp_path):
    pytest.importorskip("matplotlib")
    text = "stats runs[run=b] select name, step, mean"
    for name in ("out.svg", "out.html"):
        db.query(f"{text} into $path", path=tmp_path / name)
    page = (tmp_path / "out.html").read_text()
    inline = page[page.index("<svg") : page.index("</svg>") + len("</svg>")]
    for picture in (inline, (tmp_path / "out.svg").read_text()):
        words = {part.strip() for part in ElementTree.fromstring(picture).itertext()}
        assert {"mean by step, log scale", "broken", "h.3.w", "4 more", "<b>&$x_\\x1b[2J"} <= words
    assert "\x1b" not in str(db.query(f"plot {text}"))
