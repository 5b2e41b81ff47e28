"""Every example prints what it shows, every link leads somewhere, and every registry is documented.

`python tests/refresh_docs.py` rewrites the shown outputs. support/manual.py has the rules for examples.
"""

import re

import pytest
from support.manual import BLOCK, PAGES, ROOT, UncheckedBlock, with_true_outputs

from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.answer.causes import CAUSES
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.planner.options import OPTIONS
from tensorql.planner.settings import SETTINGS
from tensorql.planner.watchpoints import CONDITIONS
from tensorql.views.steps.functions import FUNCTIONS


def pages():
    for page in PAGES:
        text, marks = page.read_text("utf-8"), []
        if text.startswith("<!-- needs: models -->"):
            marks = [pytest.mark.models, pytest.mark.heavy]
        elif re.search(r"^import jax$", text, re.MULTILINE):
            marks = [pytest.mark.heavy]
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages()))
def test_examples_print_what_they_show(page):
    text = page.read_text("utf-8")
    assert text == with_true_outputs(text), f"if the new output is right: python tests/refresh_docs.py {page}"


def fenced(language, *lines):
    return "\n".join([f"```{language}", *lines, "```\n\n"])


QUERY = "list ref where name = 'encoder.norm.weight' select numel"
CSV = f'tensorql --format csv -c "{QUERY}"'
COUNT = 'tensorql --format csv -c "list ref select count() as tensors"'
TRUE_PAGE = "".join(
    [
        fenced("python", "print(6 * 7)", "print('at', id(0))"),
        fenced("text", "42", "at …"),
        fenced("sql", "list ref where name = 'encoder.embed.weight' select nbytes;"),
        fenced("text", "nbytes", "──────", " 65536", "1 tensor"),
        fenced("sh", CSV),
        fenced("text", "numel", "64"),
        fenced("sh", "tensorql diff ref act  # exits 1"),
        fenced("console", f"$ {COUNT}", "tensors", "14"),
        fenced("console", "$ tensorql -c ''", "error: …", "  hint: …", "$ echo $?", "2"),
        "<!-- not run: needs S3 -->\n" + fenced("sh", "tensorql diff s3://a/b s3://a/c"),
    ]
)


@pytest.mark.parametrize(
    ("true", "false"),
    [
        pytest.param("42", "43", id="after python"),
        pytest.param("65536", "65537", id="after sql"),
        pytest.param("\n64\n", "\n65\n", id="after sh"),
        pytest.param("\n14\n", "\n15\n", id="console"),
        pytest.param("# exits 1", "# exits 2", id="exit code in sh"),
        pytest.param("  # exits 1", "", id="no exit code in sh"),
        pytest.param("$?\n2", "$?\n0", id="exit code in console"),
        pytest.param("$ echo $?\n2\n", "", id="no exit code in console"),
    ],
)
def test_a_changed_figure_is_caught_and_restored(true, false):
    altered = TRUE_PAGE.replace(true, false)
    assert altered != TRUE_PAGE
    assert with_true_outputs(altered) == TRUE_PAGE


@pytest.mark.parametrize(
    "page",
    [
        fenced("yaml", "a: 1"),
        fenced("", "no language"),
        fenced("text", "follows nothing"),
        fenced("python", "print(1)") + "Prose.\n\n" + fenced("text", "1"),
        fenced("sh", "pip install ."),
        fenced("console", "no prompt"),
        "<!-- not run: -->\n" + fenced("yaml", "a: 1"),
        "<!-- not run: needs S3 -->\n" + fenced("python", "print(1)") + fenced("text", "1"),
    ],
    ids=range(8),
)
def test_a_block_that_nothing_checks_is_refused(page):
    with pytest.raises(UncheckedBlock):
        with_true_outputs(page)


def test_a_test_in_a_page_is_run():
    with pytest.raises(AssertionError, match="1 failed"):
        with_true_outputs(fenced("python", "def test_wrong():", "    assert 1 == 2"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                path,
                anchor,
            )


def test_the_pages_for_users_stay_short():
    pages = [page for page in PAGES if page.parent.name != "internals"]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 26_000


def test_the_readme_lists_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if path not in PAGES[0].read_text("utf-8")] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("metrics.md", [*DIFF_METRICS, *STATS_METRICS, *OPTIONS]),
        ("language.md", [*CATALOG_COLUMNS, *CONDITIONS, *SETTINGS]),
        ("views.md", list(FUNCTIONS)),
        ("why.md", list(CAUSES)),
    ],
)
def test_the_manual_names_every_entry(page, names):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
