"""A report is written whole or not at all, in the format that its extension names."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError, printable, require
from tensorql.core.secrets import without_secrets
from tensorql.io.atomic import replacing
from tensorql.output.formats import render
from tensorql.output.script import ScriptRun

EXTENSIONS = (".csv", ".json", ".md", ".html", ".xml", ".parquet", ".png", ".svg")
_LIBRARIES = {
    ".parquet": ("pyarrow", "frames"),
    ".png": ("matplotlib", "plots"),
    ".svg": ("matplotlib", "plots"),
}


def check_report_path(path: str | os.PathLike[str], extension: str | None = None) -> str:
    """Return a report's extension, or refuse one that cannot be written before any work is done for it."""
    path = os.fspath(path)
    extension = extension or os.path.splitext(path)[1].lower()
    if extension not in EXTENSIONS:
        hints = [f"end it with one of {', '.join(EXTENSIONS)}"]
        if extension in (".safetensors", ".npz", ".zarr"):
            hints.append("to write tensors, use: export SNAPSHOT to 'PATH'")
        raise TensorQLError(f"cannot tell which kind of report '{path}' should be", hints=hints)
    if "://" in path or "\0" in path or not path:
        raise TensorQLError(f"a report needs a local path, not '{path}'")
    if os.path.isdir(os.path.expanduser(path)):
        raise TensorQLError(f"cannot write '{path}': it is a folder")
    if extension in _LIBRARIES:
        require(*_LIBRARIES[extension], f"writing {extension}")
    return extension


def write_report(
    answers: Sequence[Answer],
    path: str | os.PathLike[str],
    *,
    extension: str | None = None,
    title: str | None = None,
    error: str | None = None,
) -> None:
    """`extension` overrides the path's own; `error` is what stopped the script short."""
    extension = check_report_path(path, extension)
    run = ScriptRun(answers, title and without_secrets(title), error and without_secrets(error))
    with replacing(os.fspath(path)) as draft:
        if extension == ".parquet":
            from tensorql.output.frames import write_parquet

            write_parquet([*run.findings, *run.error_rows], draft)
        elif extension in (".png", ".svg"):
            from tensorql.output.charts.pictures import write_picture

            write_picture(answers, draft, extension[1:])
        else:
            with open(draft, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(_text(run, extension) + "\n")


def _text(run: ScriptRun, extension: str) -> str:
    if extension == ".html":
        from tensorql.output.html.page import to_page

        return to_page(run)
    if extension == ".xml":
        from tensorql.output.junit import to_junit

        return to_junit(run)
    if extension == ".json":
        return "\n".join(render(answer, "json") for answer in [*run.answers, *run.error_rows])
    if extension == ".csv":
        return "\n\n".join(render(answer, "csv") for answer in [*run.findings, *run.error_rows])
    from tensorql.output.markdown import markdown_verdict, prose

    blocks = [render(answer, "markdown") for answer in run.findings]
    if run.error is not None:
        blocks.insert(0, f"### ERROR: {prose(printable(run.error.splitlines()[0]))}")
    elif len(run.gates) > 1:
        blocks[:0] = [markdown_verdict(run.gates), "---"]
    return "\n\n".join(blocks)
