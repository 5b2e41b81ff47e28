import csv
import io
import json
import math
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.answers import HEATMAP, HISTOGRAM, HOSTILE_NAMES, diff_answer

from tensorql import TensorQLError
from tensorql.answer.answer import Answer, Heatmap, Histogram
from tensorql.answer.summary import AnswerSummary, TraceVerdict
from tensorql.core.errors import printable
from tensorql.output.files import check_report_path, write_report
from tensorql.output.formats import render
from tensorql.output.frames import to_arrow, to_pandas
from tensorql.output.html.notebook import to_html


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_json_is_strict_and_one_line():
    values = [None, math.inf, -math.inf, math.nan, 0.1, 2**63 + 1, 1 - 2j, [1, math.inf]]
    line = render(Answer("peek", {"value": values}, AnswerSummary(seconds=math.inf), ["careful"]), "json")
    assert "\n" not in line
    spelled = [None, "inf", "-inf", "nan", 0.1, 2**63 + 1, {"real": 1.0, "imag": -2.0}, [1, "inf"]]
    assert list(json.loads(line, parse_constant=pytest.fail).items()) == [
        ("statement", "peek"),
        ("columns", ["value"]),
        ("rows", [{"value": value} for value in spelled]),
        ("summary", {"seconds": "inf"}),
        ("passed", None),
        ("label", None),
        ("warnings", ["careful"]),
    ]


def test_json_keeps_any_name_exactly():
    line = render(diff_answer(HOSTILE_NAMES), "json")
    assert line.isprintable()
    assert [row["name"] for row in json.loads(line)["rows"]] == HOSTILE_NAMES


def test_csv_has_every_digit_and_no_formula():
    rows = list(csv.DictReader(io.StringIO(render(diff_answer(HOSTILE_NAMES, [-1 / 3] * 10), "csv"))))
    assert [row["name"].removeprefix("'") for row in rows] == [printable(name) for name in HOSTILE_NAMES]
    assert not any(row["name"].lstrip().startswith(tuple("=+-@")) for row in rows)
    assert float(rows[0]["max_abs"]) == -1 / 3
    assert json.loads(rows[0]["shape"]) == [576, 1536]


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_markdown_shows_a_name_as_the_text_that_it_is(name):
    answer = diff_answer([name], gate=True, label=name, warnings=[f"no tensor '{name}'"])
    page = Page(MarkdownIt("commonmark").enable("table").render(render(answer, "markdown")))
    assert page.tags <= {"p", "strong", "code", "blockquote", "table", "thead", "tbody", "tr", "th", "td"}
    assert printable(name) in page.texts


def test_the_notebook_display_is_inert_and_bounded():
    page = Page(to_html(diff_answer(HOSTILE_NAMES + [f"t{i}" for i in range(500)], gate=True)))
    assert page.tags <= {"div", "p", "span", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(map(printable, HOSTILE_NAMES)) <= set(page.texts)
    assert "the first 60 of 510 rows" in page.texts


def junit(tmp_path, answers, **options):
    write_report(answers, tmp_path / "out.XML", **options)
    return ElementTree.parse(tmp_path / "out.XML").getroot()


def test_junit_lists_every_judged_row(tmp_path):
    root = junit(tmp_path, [diff_answer(HOSTILE_NAMES, [0.0] * 8 + [0.5, None], gate=True)] * 2)
    assert (root.get("tests"), root.get("failures"), root.get("errors")) == ("20", "4", "0")
    assert [case.get("name") for case in root[0]] == [printable(name) for name in HOSTILE_NAMES]
    assert root[0].get("name") != root[1].get("name")
    assert "at [1,2] ref 1, act 1.25" in root.find(".//failure").text


def test_junit_is_never_green_for_nothing(tmp_path):
    assert junit(tmp_path, [diff_answer([], gate=True)]).get("failures") == "1"
    assert junit(tmp_path, [diff_answer(["a"], [0.0], gate=True)], error="no such file").get("errors") == "1"
    assert junit(tmp_path, [diff_answer(["a"])]).get("skipped") == "1"


@pytest.mark.parametrize("extension", ["json", "csv", "md", "html", "xml"])
def test_a_report_shows_what_stopped_its_script(tmp_path, extension):
    write_report([diff_answer(["a"], [0.0], gate=True)], tmp_path / f"out.{extension}", error="disk on fire")
    assert "disk on fire" in (tmp_path / f"out.{extension}").read_text("utf-8")


def test_frames_keep_values_and_types(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    pytest.importorskip("pandas")
    table = {"n": [2**53 + 1, None], "big": [2**64 - 1, 0], "shape": [[2, 3], None], "x": [1, math.inf]}
    assert to_arrow(Answer("diff", table)).to_pydict() == table
    assert to_pandas(Answer("diff", table))["n"][0] == 2**53 + 1
    assert to_arrow(Answer("show", {"value": [True, "auto", None]}))["value"].to_pylist() == [
        "true",
        "auto",
        None,
    ]
    write_report([Answer("diff", table, text="first"), diff_answer(["a"])], tmp_path / "out.parquet")
    stacked = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert stacked["statement"] == ["first", "first", "diff ref act"]
    assert stacked["name"] == [None, None, "a"]


def test_pictures_draw_awkward_data_and_keep_names_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    figures = [
        HISTOGRAM,
        HEATMAP,
        Histogram("$\\bad{$ <b>", "value", [5.0, 5.0], [3]),
        Histogram("huge", "value", [-1.7e308, 0.0, 1.7e308], [1, 1]),
        Histogram("empty", "value", [], []),
        Heatmap("all nan", [0, 1], [0, 1], [[math.nan]]),
    ]
    write_report([Answer("hist", figures=figures)], tmp_path / "figures.svg")
    assert "$\\bad{$ <b>" in ElementTree.parse(tmp_path / "figures.svg").getroot().itertext()
    stepped = diff_answer(["a [step=0]", "b [step=0]"], [1e-7, 0.5])
    stepped.summary.trace = TraceVerdict("fault", ["b"])
    write_report([stepped], tmp_path / "profile.svg")
    assert "error is born at b" in ElementTree.parse(tmp_path / "profile.svg").getroot().itertext()
    write_report([diff_answer(list("abcd"), [0.0, 1e-3, math.inf, None])], tmp_path / "profile.PNG")
    assert (tmp_path / "profile.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_report_that_fails_leaves_the_old_file(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "out.png").write_text("old")
    with pytest.raises(TensorQLError, match="no picture"):
        write_report([Answer("list", {"name": ["a"]})], tmp_path / "out.png")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.png", "old")]


def test_bad_report_paths_are_refused_up_front(tmp_path, monkeypatch):
    (tmp_path / "folder.csv").mkdir()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for path, complaint in [
        ("out.txt", r"\.csv, \.json"),
        ("out.safetensors", "export"),
        (tmp_path / "folder.csv", "is a folder"),
        ("out.png", "'plots' extra"),
    ]:
        with pytest.raises(TensorQLError, match=complaint):
            check_report_path(path)
