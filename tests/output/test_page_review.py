"""What a reviewer does with a report, on a phone and on a laptop."""

import contextlib

import numpy as np
import pytest
import safetensors.numpy
from support.answers import HOSTILE_NAMES
from support.commands import tensorql
from support.pages import click_cursor, figures, go_to_point, names, on_screen, pasted
from support.reports import AUDIT, NAN, SCALED, write_checkpoints

import tensorql as tql
from tensorql.core.errors import printable

GATE, DIFF, WHY = "#section-1", "#section-2", "#section-3"
ODD = [name for name in HOSTILE_NAMES if "\x00" not in name]


def blocks(gain):
    def forward(x, tap):
        for number in range(4):
            x = tap(f"blocks.{number}", np.tanh(x) * (gain if number == 2 else 1))
        return x

    return forward


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    values = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    with contextlib.chdir(folder := tmp_path_factory.mktemp("reports")):
        write_checkpoints()
        assert tensorql("-c", AUDIT, "--report", "audit.html")[0] == 1
        tql.diff("ref.safetensors", "act.safetensors", where="not name contains 'down'", into="diff.html")
        tql.locate(blocks(1), blocks(1.5), (values,), into="locate.html")
        tql.why(dict.fromkeys(ODD, values), dict.fromkeys(ODD, values * np.nan), into="odd.html")
        for step in range(4):
            safetensors.numpy.save_file({"it's": values + step**2, "b": values}, f"{step}.safetensors")
        series = "diff '0.safetensors' '{step}.safetensors'"
        gates = f"{series} expect max_abs < 2; {series} group by step expect max_abs < 2"
        tensorql("-c", f"{series}; {gates}", "--report", "steps.html")
    return folder


@pytest.fixture(params=[390, pytest.param(640, marks=pytest.mark.heavy), 1280])
def report(request, visit, folder):
    return lambda name="audit", fragment="": visit(folder / f"{name}.html", fragment, request.param)


def test_a_point_leads_to_its_row_and_its_figures_or_says_how_to_get_them(report, folder):
    page = report()
    assert go_to_point(page, f"{GATE} canvas.profile", "Home", "ArrowDown").startswith(f"{SCALED}\nfailed")
    click_cursor(page)
    assert names(page, GATE) == [SCALED] and figures(page, GATE) == {SCALED}
    assert page.input_value(f"{GATE} input") == ""

    passed = go_to_point(page, f"{GATE} canvas.profile", "End").partition("\n")[0]
    click_cursor(page)
    said = page.text_content(f"{GATE} .selection")
    assert "passed: close" in said and "not among the rows" in said and "no figures" in said
    assert figures(page, GATE) == set()
    with contextlib.chdir(folder):
        drawn = tql.connect().query(page.text_content(f"{GATE} .selection pre"))
        assert {row["name"] for row in drawn} == {passed}
    page.click(f"{GATE} >> text=Show all")
    assert figures(page, GATE) == {SCALED, NAN}


def test_the_address_holds_the_view(report):
    page = report()
    page.fill(f"{DIFF} input", "layers.1* mlp")
    page.click(f"{DIFF} th:has-text('max_abs')")
    page.click(f"{DIFF} .chip:has-text('close')")
    page.click(f"{GATE} td.key >> text={NAN}")
    shown, fragment = names(page, DIFF), "#" + page.url.partition("#")[2]
    assert len(shown) == 32 and shown != sorted(shown)
    page.goto("about:blank")
    page = report("audit", fragment)
    assert (names(page, DIFF), names(page, GATE)) == (shown, [NAN])
    assert page.input_value(f"{DIFF} input") == "layers.1* mlp"
    assert not page.is_visible("#section-0 canvas")
    page.goto("about:blank")
    page = report("audit", "#section-0&sort.2=nothing&page.2=99&status.2=x&at.1=x")
    assert on_screen(page, "#section-0 canvas") and len(names(page, DIFF)) == 168


def test_the_name_stays_beside_the_numbers(report):
    page = report("audit", GATE)
    page.locator(f"{GATE} .rows").scroll_into_view_if_needed()
    assert on_screen(page, f"{GATE} td.key") and on_screen(page, f"{GATE} td.number")
    page.eval_on_selector(f"{GATE} .rows", "rows => { rows.scrollLeft = rows.scrollWidth }")
    name, number = (page.locator(f"{GATE} {x}").first.bounding_box() for x in ("td.key", "td:last-child"))
    assert on_screen(page, f"{GATE} td.key") and on_screen(page, f"{GATE} td:last-child")
    assert name["x"] + name["width"] <= number["x"]
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_an_audit_leads_with_the_causes_and_draws_only_what_failed(report):
    page = report()
    findings = page.locator("header .findings li").all_text_contents()
    assert [text.partition(":")[0] for text in findings] == [
        f"{SCALED} scaled",
        f"{NAN} localized",
        "model.layers.{n}.mlp.down_proj.weight ×24 transposed",
    ]
    assert on_screen(page, "header") and "metadata.eps" in page.text_content("header")
    assert set(page.locator("figure code").all_text_contents()) == {SCALED, NAN}
    assert names(page, WHY)[:2] == [SCALED, NAN]
    page.click(f"header >> text={SCALED}")
    assert names(page, WHY) == [SCALED] and on_screen(page, f"{WHY} .selection")


def test_the_filter_takes_words_and_patterns(report):
    page = report()
    counts = {"19 attn": 4, "layers.12.*attn*": 4, "1 mlp": 3, "%.{n}.mlp.up_proj.weight": 24, "*.up_proj": 0}
    for text, count in (
        counts | {"layers.?.*q_*": 10, "status=differs": 1, "[19,32]": 168, "(*[": 0}
    ).items():
        page.fill(f"{DIFF} input", text)
        assert len(names(page, DIFF)) == count, text


def test_a_gates_chart_shows_the_limit_and_marks_the_failures(report):
    page = report("audit", GATE)
    assert page.locator(f"{GATE} .legend").all_text_contents() == ["2 failed", "166 passed", "limit 0.01"]
    assert go_to_point(page, f"{GATE} canvas.profile", "Shift") == f"{NAN}\nfailed: nonfinite, limit 0.01"
    failed, limit, passed = page.eval_on_selector(
        f"{GATE} canvas.profile",
        """canvas => {
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            const pixels = new Uint32Array(data.buffer);
            const heights = (color) => [...pixels.keys()].filter((at) => pixels[at] === color)
                .map((at) => Math.floor(at / canvas.width));
            return [0xff2e22cf, 0xffdf5082, 0xff377f1a].map(heights);  // Red, violet and green, as ABGR.
        }""",
    )
    assert max(failed) < min(limit) <= max(limit) < min(passed) and len(limit) > 100


def test_the_keyboard_tooltips_and_copying(report):
    page = report("audit", GATE)
    page.focus(f"{GATE} .copy")
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert names(page, GATE) == [NAN]
    assert pasted(page).endswith("label 'Weights are within the budget'")
    assert go_to_point(page, f"{GATE} figure:visible canvas >> nth=1", "Home", "ArrowDown").startswith(
        "[1:2, 0:1]"
    )
    assert go_to_point(page, f"{GATE} canvas.profile", "End") and on_screen(page, "#tip")
    page.eval_on_selector(f"{GATE} canvas.profile", "chart => chart.scrollIntoView(false)")
    box = page.locator(f"{GATE} canvas.profile").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 15, box["y"] + box["height"] - 5)
    assert page.is_visible("#tip") and on_screen(page, "#tip")
    page.click(f"{GATE} >> text=Copy rows")
    assert [line.split("\t")[:2] for line in pasted(page).split("\n")] == [
        ["name", "status"],
        [NAN, "nonfinite"],
    ]


def test_the_heading_names_both_sides(report):
    sides = "act.safetensors against ref.safetensors"
    assert report().text_content("h1") == f"FAILED: 1 of 2 gates failed {sides}"
    assert report("diff").text_content("h1") == f"2 of 144 tensors differ {sides}"
    page = report("locate")
    sides = "the port (forward) against the reference (forward)"
    assert page.text_content("h1") == f"Fault: error is born in 1 place {sides}"
    assert page.text_content(".findings li").startswith(
        "blocks.2 scaled: the actual is the reference times 1.5"
    )


def test_points_over_steps_and_of_groups_lead_to_their_rows(visit, folder):
    page = visit(folder / "steps.html")
    go_to_point(page, "#section-0 canvas.lines", "End", "ArrowLeft")
    click_cursor(page)
    statement = page.text_content("#section-0 .selection pre")
    assert statement.endswith("and step=3") and len(names(page, "#section-0")) == 1
    go_to_point(page, "#section-1 canvas.profile", "Home", "ArrowDown", "Enter")
    assert names(page, "#section-1") == ["it's"] and figures(page, "#section-1") == {"it's [step=2]"}
    go_to_point(page, "#section-2 canvas.profile", "End", "Enter")
    assert names(page, "#section-2") == ["3"]
    with contextlib.chdir(folder):
        assert len(tql.connect().query(statement)) == 64


def test_odd_names_stay_text_in_the_header_the_address_and_the_clipboard(visit, folder):
    page = visit(folder / "odd.html")
    page.click("text=Copy rows")
    assert {'\'=HYPERLINK("x")', "'@someone", "' +1"} <= {x.split("\t")[0] for x in pasted(page).split("\n")}
    page.click("header summary")
    selected = []
    for link in page.locator("header a").all():
        link.click()
        selected += names(page, "#section-0")
    assert sorted(selected) == sorted(map(printable, ODD))
    assert page.locator("script").count() == 2 and page.locator("img").count() == 0


def opaque_pixels(page, canvas):
    return page.eval_on_selector(
        canvas,
        """canvas => {
            const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
            copy.drawImage(canvas, 0, 0);
            const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
            return data.filter((value, at) => at % 4 === 3 && value === 255).length;
        }""",
    )


def test_a_link_shows_the_figures_that_another_section_draws(report):
    page = report()
    page.click(f"header >> text={SCALED}")
    assert figures(page, WHY) == {SCALED} and "no figures" not in page.text_content(f"{WHY} .selection")
    assert page.is_visible(f"{WHY} >> text=as drawn for “Weights are within the budget”")


def test_the_filter_takes_conditions_and_says_what_is_wrong_with_one(report):
    page = report()
    for text, expected in {"rel_l2>0.2": [SCALED, NAN], "layer = 1 and max_abs >= 1e-1": [SCALED]}.items():
        page.fill(f"{DIFF} input", text)
        assert names(page, DIFF) == expected and not page.is_visible(f"{DIFF} .hint")
    page.fill(f"{DIFF} input", "layer=12")
    assert len(names(page, DIFF)) == 7 and all(".12." in name for name in names(page, DIFF))
    hints = {
        "lyer=3": "no column lyer",
        "rmse<x": "takes a number",
        "name>3": "is text",
        "zz": "No row matches",
    }
    for text, hint in hints.items():
        page.fill(f"{DIFF} input", text)
        assert hint in page.text_content(f"{DIFF} .hint")


def test_charts_and_figures_follow_the_filter(report):
    page = report("audit", GATE)
    chart = f"{GATE} canvas.profile"
    before = opaque_pixels(page, chart)
    page.fill(f"{GATE} input", "layer=12")
    assert figures(page, GATE) == {NAN} and opaque_pixels(page, chart) < before
    assert all(".12." in go_to_point(page, chart, key) for key in ("Home", "End"))


def test_a_selection_is_marked_and_in_sight_and_back_undoes_it(report):
    page = report("audit", DIFF)
    page.locator(f"{DIFF} input").press_sequentially("attn")
    name = go_to_point(page, f"{DIFF} canvas.profile", "End").partition("\n")[0]
    page.keyboard.press("Enter")
    assert page.text_content(f"{DIFF} tr.selected td.key") == name
    assert page.locator(f"{DIFF} .chosen").count() == 1
    assert on_screen(page, f"{DIFF} .selection") and on_screen(page, f"{DIFF} tr.selected td.key")
    page.go_back()
    assert len(names(page, DIFF)) == 96 and not page.locator("tr.selected, .chosen").count()
    page.go_back()
    assert len(names(page, DIFF)) == 168 and page.url.endswith(f"audit.html{DIFF}")


def test_a_tooltip_goes_when_the_page_moves_or_a_point_is_chosen(report):
    page = report("audit", GATE)
    page.hover(f"{GATE} canvas.profile")
    page.wait_for_selector("#tip")
    page.evaluate("scrollBy(0, 5)")
    page.wait_for_selector("#tip", state="hidden", timeout=10_000)
    page.click(f"{GATE} canvas.profile")
    assert page.is_visible(f"{GATE} .selection") and not page.is_visible("#tip")


def test_a_chart_over_steps_fits_the_window(report):
    page = report("steps")
    go_to_point(page, "#section-0 canvas.lines", "End")
    assert on_screen(page, "#section-0 canvas.lines") and on_screen(page, ".cursor")
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_locate_draws_the_runs_error_beside_each_steps_own(visit, folder):
    page = visit(folder / "locate.html")
    assert "the whole run's error, up to that step" in page.locator(".legend").all_text_contents()
    values = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    ours, theirs = (blocks(gain)(values, lambda name, x: x) for gain in (1, 1.5))
    off = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
    assert go_to_point(page, "canvas.profile", "End").endswith(f"own rel_l2 0; the run is off by {off:.4g}")
    assert page.locator("#section-0 th").all_text_contents()[:2] == ["name", "cause"]
