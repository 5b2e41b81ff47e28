"""Every example in the manual runs, every link leads somewhere, and every registry is documented."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import tensorql

import tensorql as tql
from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.diagnose.causes import CAUSES
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.planner.options import OPTIONS
from tensorql.planner.settings import SETTINGS
from tensorql.planner.watchpoints import CONDITIONS
from tensorql.views.functions import FUNCTIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def pages():
    for page in PAGES:
        downloads = page.read_text("utf-8").startswith("<!-- needs: models -->")
        yield pytest.param(page, id=page.name, marks=[pytest.mark.models] * downloads)


@pytest.fixture
def db():
    subprocess.run([sys.executable, ROOT / "examples" / "make_snapshots.py"], check=True)
    metrics, db = dict(DIFF_METRICS), tql.connect()
    db.execute("ingest 'ref.safetensors' as ref; ingest 'act.safetensors' as act")
    yield db
    for added in DIFF_METRICS.keys() - metrics.keys():
        del DIFF_METRICS[added]


@pytest.mark.parametrize("page", list(pages()))
def test_examples_run(page, db):
    names = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            for library in re.findall(
                r"^(?:import|from) (torch|transformers|gguf|onnx|jax|distributed)\b", code, re.M
            ):
                pytest.importorskip(library)
            exec(compile(code, page.name, "exec"), names)
        elif language == "sql":
            assert db.execute(code)
        elif language == "sh":
            for command in re.findall(r"^tensorql (.*)", code.replace("\\\n", " "), re.MULTILINE):
                exit_code, _, errors = tensorql(*shlex.split(command, comments=True))
                assert exit_code in (0, 1), errors
        elif language == "console":
            for command, shown in re.findall(r"^\$ tensorql (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
                assert tensorql(*shlex.split(command))[1].strip() == shown.strip()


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


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text("utf-8")] == []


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
