"""What a report marks, names and offers must be true."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.answers import diff_answer
from support.commands import tensorql
from support.pages import figures, go_to_point

import tensorql as tql
from tensorql.output.files import write_report

VALUES = np.random.default_rng(0).standard_normal((8, 8), np.float32)
SCRIPT = """
let base = $ref;
let halved = $act | map '*' to x * $half;
let base = base | skip 'b';
ingest $ref as stored;
diff base halved where name in ('a', $quoted) with atol = $tol;
diff $ref $act where name = 'a' per axis 0 limit 2;
diff '{step}.safetensors' across step;
diff $ref $act expect rel_l2 < 1e-9;
diff $ref, $act across run;
why $ref 'turned.safetensors' where name != $quoted;
diff stored 'turned.safetensors' with align = true;
stats '{step}.safetensors' with finite_only = true;
list stored;
watch '{step}.safetensors' for too_large(abs_mean_gt = 0);
worst $ref $act limit 2;
let rows = diff base halved;
from rows where rel_l2 > 0;
"""


@pytest.fixture
def files():
    for step in range(3):
        tensors = {name: VALUES * (1 + step) + at for at, name in enumerate(("a", "it's", "b", *"cdefgh"))}
        safetensors.numpy.save_file(tensors, f"{step}.safetensors")
    turned = {name: each.T.copy() for name, each in safetensors.numpy.load_file("0.safetensors").items()}
    safetensors.numpy.save_file(turned, "turned.safetensors")


def offered(page):
    """Select each row in turn, and gather all that has a button to copy it as a statement."""
    return page.evaluate("""() => {
        const found = new Set();
        const blocks = () => document.querySelectorAll(".code pre:not(.steps)");
        const gather = () => blocks().forEach((block) => found.add(block.textContent));
        for (const section of document.querySelectorAll("main > details")) {
            const rows = () => section.querySelectorAll("td.key button");
            for (const row of new Set([0, 1, rows().length - 1])) {
                rows()[row]?.click();
                gather();
                if (section.querySelector("tr.selected")) rows()[0].click();
            }
        }
        return [...found];
    }""")


def assert_all_run(statements):
    for statement in statements:
        last = tql.connect().execute(statement)[-1]
        if "heatmap" in statement or "hist" in statement:
            assert len(last), statement


def test_every_statement_that_a_report_offers_runs_by_itself(visit, files):
    given = {"ref": "0.safetensors", "act": "1.safetensors", "half": 0.25, "tol": 1e-3, "quoted": "it's"}
    parameters = [word for name, value in given.items() for word in ("--param", f"{name}={value}")]
    code, _, error = tensorql("-c", SCRIPT, *parameters, "--report", "report.html")
    assert code == 1, error
    statements = offered(visit(Path("report.html").resolve()))
    for part in ("heatmap base halved", "across step where", "across run where", "hist stored", "transpose"):
        assert any(part in statement for statement in statements), part
    assert_all_run(statements)


def test_the_statement_of_a_call_has_its_paths_and_options(visit, files):
    tql.diff(Path("0.safetensors"), "1.safetensors", atol=100, where="name = 'a'", into="report.html")
    statements = offered(visit(Path("report.html").resolve()))
    assert [row["status"] for row in tql.connect().query(statements[0])] == ["close"]
    assert_all_run(statements)


def test_nothing_is_offered_that_needs_a_python_object(visit):
    tensors = dict.fromkeys("abcdefgh", VALUES)
    tql.diff(tensors, tensors, into="report.html")
    assert offered(visit(Path("report.html").resolve())) == []


@pytest.mark.parametrize("second", ["rel_l2 < 0.1", "not rel_l2 >= 0.1"])
def test_a_row_fails_only_on_the_limit_that_it_broke(visit, second):
    ref = {"large": np.full(4, 100.0), "small": np.full(4, 0.01)}
    act = {"large": ref["large"] + 2, "small": ref["small"] * 2}
    tql.diff(ref, act, expect=f"max_abs < 1 and {second}", into="report.html")
    page = visit(Path("report.html").resolve())
    tips = [go_to_point(page, f"canvas.profile >> nth={n}", key) for n in (0, 1) for key in ("Home", "End")]
    met = "met this limit, but failed the gate"
    assert [tip.split("\n")[1].partition(":")[0] for tip in tips] == ["failed", met, met, "failed"]


def test_locate_names_a_change_of_definition_as_the_cause(visit):
    torch = pytest.importorskip("torch")
    sides = [torch.nn.Sequential(torch.nn.LeakyReLU(slope)) for slope in (0.1, 0.3)]
    tql.locate(*sides, (torch.from_numpy(VALUES),), into="report.html")
    page = visit(Path("report.html").resolve())
    assert page.text_content("td:nth-child(2)").startswith("negative_slope is 0.3, not 0.1")


def test_printing_shows_every_row_of_every_section(visit, tmp_path):
    answers = [diff_answer([f"w{n}" for n in range(count)], [0.0] * count, gate=True) for count in (450, 3)]
    write_report(answers, tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    page.evaluate("""addEventListener("beforeprint", () => {
        window.printed = [...document.querySelectorAll("details[open] tbody tr")].length;
    })""")
    n_pages = page.pdf().count(b"/Type /Page\n")
    assert page.evaluate("printed") == 453 and n_pages >= 6
    assert page.locator("#section-0 tbody tr").count() == 200


def test_titles_shorten_paths_but_keep_them_apart(visit, files):
    cache = f"cache/hub/models--org--model/snapshots/{'0a' * 20}/model.safetensors"
    runs = [f"a/long/way/down/to/the/runs/{run}/final/model.safetensors" for run in ("old", "new")]
    for path in (cache, *runs):
        Path(path).parent.mkdir(parents=True)
        Path(path).hardlink_to("0.safetensors")
    expected = {
        (cache, runs[0]): "…/final/model.safetensors against org/model/model.safetensors",
        tuple(runs): "…/new/final/model.safetensors against …/old/final/model.safetensors",
    }
    for number, (paths, title) in enumerate(expected.items()):
        tensorql("diff", *paths, "--report", f"{number}.html")
        page = visit(Path(f"{number}.html").resolve())
        assert page.text_content("h1 .sides") == title
        assert "snapshots" not in page.title() and "long" not in page.title()


@pytest.mark.parametrize("lead", ["set strict = true;", "set strict = true; let rows ="])
def test_a_statement_from_a_strict_report_fails_as_it_did(visit, lead):
    for name in "ab":
        safetensors.numpy.save_file({"w": VALUES}, f"{name}.safetensors", {"author": name})
    script = f"{lead} diff 'a.safetensors' 'b.safetensors' expect rel_l2 < 0.01"
    assert tensorql("-c", script, "--report", "report.html")[0] == 1
    statements = offered(visit(Path("report.html").resolve()))
    assert tensorql("-c", statements[0])[0] == 1


def test_figures_are_lent_only_between_statements_on_the_same_values(visit, files):
    script = """
        let a = '1.safetensors'; diff '0.safetensors' a where name = 'a' expect bitwise;
        diff '0.safetensors' '1.safetensors';
        diff '0.safetensors' (a | map '*' to x / 2);
        let a = '0.safetensors'; diff '0.safetensors' a
    """
    tensorql("-c", script, "--report", "report.html")
    page = visit(Path("report.html").resolve(), "#row.1=a&row.2=a&row.3=a")
    assert [figures(page, f"#section-{number}") for number in (1, 2, 3)] == [{"a"}, set(), set()]


def test_the_header_says_which_pair_a_gate_or_a_bug_belongs_to(visit, files):
    Path("it's.safetensors").hardlink_to("0.safetensors")
    tensors = safetensors.numpy.load_file("0.safetensors")
    safetensors.numpy.save_file(tensors | {"a": VALUES * np.nan}, "nan.safetensors")
    script = "let r = '0.safetensors'; diff r 'it''s.safetensors' expect bitwise; why r 'nan.safetensors'"
    tensorql("-c", script, "--report", "report.html")
    page = visit(Path("report.html").resolve())
    assert page.text_content(".gates span:not(.badge)").startswith("it's.safetensors against 0.safetensors")
    assert page.text_content(".findings h2").endswith("in nan.safetensors against 0.safetensors")


def test_the_sides_are_named_once_and_the_worst_tensor_is_a_link(visit, files):
    tensorql("diff", "0.safetensors", "1.safetensors", "--report", "report.html")
    page = visit(Path("report.html").resolve())
    assert page.title().count("0.safetensors") == page.text_content("header").count("0.safetensors") == 1
    page.click("header .worst")
    assert page.text_content("header .worst").startswith(page.text_content("tr.selected td.key") + ":")


def test_locate_says_where_the_run_holds_nan(visit):
    def port(x, tap, factor=np.nan):
        return tap("last", tap("middle", tap("first", x + 1) * factor) + 1)

    result = tql.locate(lambda x, tap: port(x, tap, 2), port, (VALUES,), into="report.html")
    assert np.isnan(result.summary["output_rel_l2"]) and "outputs hold NaN" in str(result)
    page = visit(Path("report.html").resolve())
    assert "The outputs hold NaN or infinity." in page.text_content("header")
    assert go_to_point(page, "canvas.profile", "End").endswith("the run holds NaN or infinity here")


def test_a_count_has_its_chart_and_a_broken_statistic_is_off_the_scale(visit):
    tensors = {"a": np.float32([1, np.nan]), "b": np.float32([1, 2])}
    tql.connect().execute("stats $x expect n_nan = 0 and absmax < 100 into 'report.html'", x=tensors)
    page = visit(Path("report.html").resolve())
    count, size = (go_to_point(page, f"canvas.profile >> nth={n}", "Home") for n in (0, 1))
    assert "n_nan 1, limit 0" in count and "absmax" not in size


def test_the_filter_serves_the_points_that_have_no_row(visit, files):
    script = "diff '0.safetensors' '{step}.safetensors' expect max_abs < "
    tensorql("-c", f"{script} 100; {script} 1", "--report", "report.html")
    page = visit(Path("report.html").resolve(), "#section-0")
    assert "name order, step by step" in page.text_content("#section-0 h3")
    page.fill("#section-0 input", "name=c max_abs>0")
    assert go_to_point(page, "#section-0 canvas.profile", "Home").startswith("c [step=1]")
    assert not page.is_visible("#section-0 .hint") and not page.is_visible("#section-0 table")
    page.fill("#section-1 input", "rmse<9")
    assert "rmse only for the rows of this table" in page.text_content("#section-1 .hint")
