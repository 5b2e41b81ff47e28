"""The HTML report, in a real browser."""

import pytest
from support.answers import HEATMAP, HISTOGRAM, HOSTILE_NAMES, diff_answer

from tensorql.answer.summary import TraceVerdict
from tensorql.core.errors import TensorQLError, printable
from tensorql.output.files import write_report


@pytest.fixture
def open_report(visit, tmp_path):
    def open_it(answers, **options):
        write_report(answers, tmp_path / "report.html", **options)
        return visit(tmp_path / "report.html")

    return open_it


def names(page):
    return page.locator("tbody td:first-child").all_text_contents()


def test_ten_thousand_rows_sort_filter_and_turn_pages(open_report):
    errors = [1 + (i * 7919 % 10_000) * 1e-9 for i in range(10_000)]  # They all print as 1.
    errors[5000] = None
    page = open_report([diff_answer([f"layer.{i}.w" for i in range(10_000)], errors)])
    assert page.text_content(".count") == "1 to 200 of 10,000 rows"
    ascending = [f"layer.{i}.w" for i in sorted(set(range(10_000)) - {5000}, key=errors.__getitem__)]
    page.click("th:has-text('max_abs')")
    assert names(page) == ["layer.5000.w", *ascending[:-200:-1]]
    page.click("th:has-text('max_abs')")
    page.click("text=Next")
    assert names(page) == ascending[199:399]
    page.click("th:has-text('name')")
    page.fill("input", "LAYER.999")
    assert names(page) == ["layer.999.w", *(f"layer.{i}.w" for i in range(9990, 10_000))]
    page.fill("input", "")
    page.click(".chip:has-text('nonfinite')")
    assert names(page) == ["layer.5000.w"]


def test_names_stay_text(open_report):
    answer = diff_answer(["<script>", *HOSTILE_NAMES], gate=True, label="<script>", warnings=HOSTILE_NAMES)
    answer.summary.trace = TraceVerdict("fault", [HOSTILE_NAMES[1]])
    page = open_report([answer], title="</title><script>alert(1)</script>")
    assert names(page) == ["<script>", *map(printable, HOSTILE_NAMES)]
    assert page.locator("script").count() == 2
    assert page.locator("img").count() == 0
    assert page.text_content("h1") == "FAILED: 1 of 1 gate failed"


def test_charts_are_drawn_and_answer_the_pointer(open_report):
    answer = diff_answer(["w0", "w1", "w2"], [1e-6, 0.5, 0.0], details=lambda: [HISTOGRAM, HEATMAP])
    page = open_report([answer])
    page.wait_for_function("""() => {
        const canvases = [...document.querySelectorAll('canvas')];
        const blank = ({width, height}) => Object.assign(document.createElement('canvas'), {width, height});
        return canvases.length === 3 && canvases.every(c => c.toDataURL() !== blank(c).toDataURL());
    }""")
    page.hover("canvas.profile")
    assert page.text_content("#tip") == "w1\ndiffers, rel_l2 0.5"
    page.click("canvas.profile")
    assert names(page) == ["w1"]


def test_a_script_that_stopped_does_not_read_as_a_pass(open_report):
    page = open_report([diff_answer(["a"], [0.0], gate=True)], error="cannot read 'b.npz'")
    assert page.text_content("h1") == "ERROR: the script did not finish"


def test_a_snapshot_dropped_before_the_report_costs_only_its_figures(open_report):
    def dropped():
        raise TensorQLError("unknown snapshot 'act'")

    page = open_report([diff_answer(["a"], [0.0], gate=True, details=dropped)])
    assert names(page) == ["a"]
    assert "unknown snapshot 'act'" in page.text_content(".warning")
