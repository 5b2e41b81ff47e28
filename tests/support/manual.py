"""Runs the examples of a page of the manual, and gives the page as it reads with their true output.

The blocks of a page run in order, in a folder that holds `ref.safetensors` and `act.safetensors`, which
are also ingested as `ref` and `act`.

| Block     | What is checked                                                                            |
|-----------|--------------------------------------------------------------------------------------------|
| `python`  | It raises nothing. Tests that it defines pass under pytest                                 |
| `sql`     | It gives no error                                                                          |
| `sh`      | Each command exits 0, or as its comment `# exits 1` says                                   |
| `console` | Each `$ ` command prints what is shown. It exits 0, or as the `$ echo $?` after it shows   |
| `text`    | It directly follows a `python`, `sql` or `sh` block, and is what that block prints         |

In shown output, `…` stands for a part of a line that depends on the machine. Any other block needs the line
`<!-- not run: REASON -->` above it.
"""

import io
import os
import re
import runpy
import shlex
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest.mock import patch

import pytest

import tensorql as tql
from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.shell.cli import exit_code

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^(?P<mark><!-- not run: \S.*? -->\n+)?(?P<indent> *)```(?P<language>.*)\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
PROMPT = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", re.MULTILINE)
COMMAND = re.compile(r"^((?:.*\\\n)*.+?)(?: +# exits (\d+))?$", re.MULTILINE)
OPTIONAL_IMPORT = re.compile(
    r"^(?:import|from) (torch|transformers|gguf|onnx|distributed|jax)\b", re.MULTILINE
)


class UncheckedBlock(Exception):
    pass


def with_true_outputs(text):
    """The page with each shown output and exit code made true. It is unchanged if they all were."""
    pieces, end, printed = [], 0, None
    with _workspace() as (db, module):
        for block in BLOCK.finditer(text):
            language, code = block["language"], block["code"]
            line = text.count("\n", 0, block.start("code"))
            before, printed = printed, None
            follows = before is not None and not text[end : block.start()].strip()
            if block["mark"]:
                pass
            elif language == "python":
                printed = _python("\n" * line + code, module)
            elif language == "sql":
                if re.search(r"into '[^']*\.(png|svg)'", code):
                    pytest.importorskip("matplotlib")
                printed = "\n\n".join(filter(None, map(str, db.execute(code))))
            elif language == "sh":
                code, printed = _sh(code)
            elif language == "console" and code.startswith("$ "):
                code = PROMPT.sub(_prompt, code)
            elif language == "text" and follows:
                code = _as_shown(before, code)
            else:
                raise UncheckedBlock(
                    f"line {line}: nothing checks this block; mark it <!-- not run: REASON -->"
                )
            pieces += [text[end : block.start("code")], code, text[block.end("code") : block.end()]]
            end = block.end()
    return "".join(pieces) + text[end:]


@contextmanager
def _workspace():
    module = ModuleType("manual_page")
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        patch.dict(os.environ),
        patch.dict(DIFF_METRICS),
        patch("shutil.get_terminal_size", return_value=os.terminal_size((0, 0))),
    ):
        for name in ("TENSORQL_STORE", "FORCE_COLOR", "PYTEST_ADDOPTS"):
            os.environ.pop(name, None)
        with redirect_stdout(io.StringIO()):
            runpy.run_path(str(ROOT / "examples" / "make_snapshots.py"))["main"](Path())
        sys.modules[module.__name__] = module
        with tql.connect() as db:
            db.execute("ingest 'ref.safetensors' as ref; ingest 'act.safetensors' as act")
            yield db, module


def _python(code, module):
    for library in OPTIONAL_IMPORT.findall(code):
        pytest.importorskip(library)
    with redirect_stdout(io.StringIO()) as out:
        exec(compile(code, "<page>", "exec"), vars(module))
    if tests := re.findall(r"^def (test_\w+)", code, re.MULTILINE):
        _pytest(tests, module)
    return out.getvalue()


def _pytest(tests, module):
    """Records the tests' baselines, and then runs the tests against them."""
    path = Path(f"{tests[0]}.py")
    path.write_text(f"from {module.__name__} import {', '.join(tests)}\n")
    arguments = [str(path), "--import-mode=importlib", "--capture=sys", "--assert=plain"]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for flags in (["--tensorql-update-new"], []):
        with redirect_stdout(io.StringIO()) as out:
            code = pytest.main([*arguments, "-p", "tensorql.regression.hooks", *flags])
        sys.modules.pop(path.stem, None)
        assert code == 0, out.getvalue()


def _command(line):
    """The exit code, and both streams as a terminal would show them."""
    program, *arguments = shlex.split(line.replace("\\\n", ""), comments=True)
    if program != "tensorql":
        raise UncheckedBlock(
            f"only tensorql commands run; mark the block of {line!r} <!-- not run: REASON -->"
        )
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(out):
        return exit_code(arguments), out.getvalue()


def _sh(code):
    lines, printed = "", ""
    for command, _ in COMMAND.findall(code):
        status, out = _command(command)
        assert status in (0, 1), out
        lines += f"{command}  # exits {status}\n" if status else f"{command}\n"
        printed += out
    return lines, printed


def _prompt(match):
    command, shown, shown_status = match.groups()
    status, out = _command(command)
    echo = f"$ echo $?\n{status}\n" if status or shown_status else ""
    return f"$ {command}\n{_as_shown(out, shown)}{echo}"


def _as_shown(printed, shown):
    """What was printed, but for the lines that the page shortens with `…` and that still fit."""
    patterns = {line: _pattern(line) for line in shown.splitlines() if "…" in line}
    lines = (line.rstrip() for line in printed.strip("\n").splitlines())
    return "".join(
        next((short for short, pattern in patterns.items() if re.fullmatch(pattern, line)), line) + "\n"
        for line in lines
    )


def _pattern(line):
    """Spaces are free too, since a shortened figure moves the columns."""
    return " *" + " +".join(".*".join(map(re.escape, word.split("…"))) for word in line.split())
