import os

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.terminal import CTRL_C, CTRL_D, ENTER, TAB, UP, Terminal

import tensorql as tql

LONG = "base_model.model.language_model.decoder.layers.{}.self_attention.query_projection.weight"


@pytest.fixture
def start(tmp_path):
    """Opens the shell beside a store that holds `reference` and `actual`."""
    ref = {LONG.format(layer): np.full((3, 4), layer + 1, np.float32) for layer in range(3)}
    save_file(ref, tmp_path / "weights.safetensors")
    with tql.connect(str(tmp_path / "tensorql.zarr")) as db:
        db.ingest(ref, "reference")
        db.ingest({**ref, LONG.format(1): ref[LONG.format(1)] + 0.125}, "actual")
    terminals = []

    def start(rows=40, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TENSORQL", "XDG", "NO_COLOR"))}
        env = {**inherited, "HOME": str(tmp_path), "TERM": "xterm-256color", **variables}
        terminals.append(Terminal(cwd=tmp_path, env=env, rows=rows))
        terminals[-1].type("", line="tql> ")
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.process.close(force=True)


def test_completion_builds_a_query(start):
    shell = start()
    line = "tql> "
    for typed, completed in [
        ("dif", "diff"),
        (" refe", " reference"),
        (" 'wei", " 'weights.safetensors'"),
        (" whe", " where"),
        (" nam", " name"),
        ("='layers.2", f"='{LONG.format(2)}'"),
    ]:
        line += completed
        shell.type(typed + TAB)
        shell.wait_until(
            lambda line=line: line[-12:] in "".join(shell.screen.display[2:5]).replace("  .. ", "")
        )
    shell.type(ENTER, line="tql> ", shows="1 equal")


def test_a_statement_over_several_lines_fits_80_columns(start):
    shell = start()
    shell.type("diff reference" + ENTER, line="  .. ")
    shell.type("actual having" + ENTER, line="  .. ", shows="having")
    shell.run("max_abs > 0", shows="1 differs")
    (row,) = [line for line in shell.text.splitlines() if "  differs  " in line]
    assert "1.self_attention" in row or "…1…" in row
    assert "0.125" in row
    assert shell.screen.buffer[2][5].fg == "green"
    shell.run("diff reference actual having cosine > 0 order by rmse desc", shows="read nothing")


def test_an_error_is_underlined_and_the_shell_goes_on(start):
    shell = start()
    shell.run("diff reference actual having max_abz > 1", shows="did you mean 'max_abs'?")
    assert "^^^^^^^\n" in shell.text
    shell.type("list 'never closed" + ENTER, line="  .. ")
    shell.run("", shows="this ' is never closed")
    shell.run("help why", shows="why REF ACT")
    shell.type("quit" + ENTER)
    assert shell.exit_code() == 0


def test_ctrl_c_cancels_a_query_and_keeps_the_shell(start, tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (1 << 38,))  # Sparse: takes no room.
    shell = start()
    shell.type("set kernel='numpy'; stats 'big.npy'" + ENTER, shows="TiB")
    shell.type(CTRL_C, line="tql> ", shows="cancelled")
    shell.type("half a thought", line="tql> half a thought")
    shell.type(CTRL_C, line="tql> ")
    shell.run("stats actual select max(max) group by ()", shows="1 row")


def test_ctrl_c_lets_an_import_finish(start, tmp_path):
    """A verb's module is imported when it is first used. This finder interrupts that import."""
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (1 << 38,))
    (tmp_path / "shim").mkdir()
    (tmp_path / "shim" / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "class Finder:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'tensorql.statements.verbs.stats':\n"
        "            signal.raise_signal(signal.SIGINT)\n"
        "            open('imported', 'w').close()\n"
        "sys.meta_path.insert(0, Finder())\n"
    )
    shell = start(PYTHONPATH=str(tmp_path / "shim"))
    shell.type("set kernel='numpy'; stats 'big.npy'" + ENTER, line="tql> ", shows="cancelled")
    assert (tmp_path / "imported").exists()


def test_history_outlives_the_shell(start):
    first = start()
    first.run("list actual limit 2", shows="2 rows")
    first.type(CTRL_D)
    assert first.exit_code() == 0
    second = start()
    second.type("l", shows="list actual limit 2")
    second.type(CTRL_C, line="tql> ")
    second.type(UP, line="tql> list actual limit 2")


def test_a_home_that_cannot_be_written_only_loses_the_history(start):
    start(HOME=os.devnull).run("list actual limit 2", shows="2 rows")


def test_tall_output_goes_to_the_pager(start):
    shell = start(rows=12, PAGER="sed s/^/paged:/")
    shell.run("list actual limit 1", shows="1 row")
    assert "paged:" not in shell.text
    shell.run("diff reference actual per axis 0, 1", shows="\n36 rows · 3 tensors · 1 differs")
    assert "paged:" in shell.text
