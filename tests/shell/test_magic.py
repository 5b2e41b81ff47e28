import numpy as np
import pytest

import tensorql as tql


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = shells.InteractiveShell.instance(
        user_ns={"a": {"w": np.ones(2)}, "b": {"w": np.zeros(2)}, "tol": 0.5}
    )
    shell.run_line_magic("load_ext", "tensorql")
    yield shell
    shell.restore_sys_module_state()
    shells.InteractiveShell.clear_instance()


def test_a_cell_takes_parameters_from_the_notebook_and_keeps_its_names(notebook):
    result = notebook.run_cell("%%tql\nlet ref = $a;\ndiff ref $b having max_abs > $tol").result
    assert [(row["name"], row["max_abs"]) for row in result.rows] == [("w", 1.0)]
    assert "<table>" in result._repr_html_()
    assert notebook.run_cell("%tql diff ref $a expect bitwise").result.passed is True


def test_a_cell_can_name_its_connection(notebook):
    notebook.user_ns["runs"] = runs = tql.connect("runs.zarr")
    notebook.run_cell("%%tql runs\ningest $a as ref").raise_error()
    assert runs["ref"]["w"].shape == (2,)


def test_a_mistake_is_shown_without_a_traceback(notebook, capsys):
    assert not notebook.run_cell("%tql list nope").success
    printed = capsys.readouterr()
    assert "unknown snapshot 'nope'" in printed.err
    assert "Traceback" not in printed.out + printed.err
