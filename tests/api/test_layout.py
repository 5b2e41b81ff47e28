"""The files of the package import in no circle, and the architecture page knows every folder."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "tensorql").rglob("*.py")
}


def imports_of(path):
    """Those inside functions and under TYPE_CHECKING count too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in submodules}
    return found & FILES.keys()


def test_no_files_import_in_a_circle():
    graph = {name: imports_of(path) for name, path in FILES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_architecture_page_names_every_folder_and_only_files_that_exist():
    page = (ROOT / "docs" / "internals" / "architecture.md").read_text()
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page))
    paths = [f"/{path.relative_to(ROOT)}" for path in (*FILES.values(), *(ROOT / "tests").rglob("*.py"))]
    paths += ["/grammar/", "/docs/internals/", "/examples/"]
    assert {name for name in named if not any(f"/{name}" in path for path in paths)} == set()
    folders = {f"{path.parent.name}/" for path in FILES.values()} - {"tensorql/"}
    assert {folder for folder in folders if not any(folder in name for name in named)} == set()
