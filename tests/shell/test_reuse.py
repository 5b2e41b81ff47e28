"""Only the shell reuses what it read from a file, and never for a gate."""

import numpy as np
import pytest

import tensorql as tql
from tensorql.shell.shell import Shell

W = np.ones(100, np.float32)
NOTE = "reuses what was read earlier"


@pytest.fixture
def mapped():
    """After its first write, writes to it leave the file's size and times alone."""
    array = np.lib.format.open_memmap("w.npy", "w+", W.dtype, W.shape)
    array[:] = W
    return array


@pytest.mark.parametrize("way", ["query", "execute"])
@pytest.mark.parametrize(
    "text",
    [
        "stats 'w.npy' select n_nan",
        "stats ('w.npy' | map 'w' to x * 2) select n_nan",
        "from (stats named) select n_nan",
        "diff stored 'w.npy' select act_n_nan",
        "list 'w.npy' where name in (stats 'w.npy' having n_nan > 0 select name) select count()",
    ],
)
def test_python_reads_its_files_anew(mapped, way, text):
    db = tql.connect()
    db.execute("ingest 'w.npy' as stored; let named = 'w.npy'")

    def n_nan():
        result = db.query(text) if way == "query" else db.execute(text)[0]
        return list(result.rows[0].values())

    assert n_nan() == [0]
    mapped[0] = np.nan
    assert n_nan() == [1]


def test_stored_snapshots_stay_cached():
    db = tql.connect()
    db.ingest({"w": W}, "a")
    db.ingest({"w": 2 * W}, "b")
    assert [db.query("diff a b").summary["bytes_read"] for _ in range(2)] == [2 * W.nbytes, 0]


@pytest.mark.parametrize(
    "lines",
    [
        ["let r = stats 'w.npy'; from r expect max = 1"],
        ["let r = stats 'w.npy'", "from r expect max = 1"],
        ["from (stats 'w.npy') expect max = 1"],
        ["stats 'w.npy'; stats 'w.npy' expect max = 1"],
        ["explain analyze stats 'w.npy' expect max = 1"],
        ["list 'w.npy' expect name in (stats 'w.npy' having max = 1 select name)"],
    ],
)
def test_a_gate_in_the_shell_never_reuses(mapped, lines, capsys):
    shell = Shell()

    def passed():
        list(shell.run("stats 'w.npy'", {}))
        capsys.readouterr()
        answers = [answer for line in lines for answer in shell.run(line, {})]
        assert NOTE not in capsys.readouterr().err
        return answers[-1].passed

    assert passed() is True
    mapped[0] = 2
    assert passed() is False


def test_the_shell_says_when_it_reuses_and_only_then(capsys):
    np.savez("x", a=W, b=W)
    shell = Shell(quiet=True)

    def outcome(text):
        answers = list(shell.run(text, {}))
        return answers[-1].summary.bytes_read, NOTE in capsys.readouterr().err

    assert outcome("stats 'x.npz' where name = 'a'; stats 'x.npz' where name = 'a'") == (0, False)
    assert outcome("stats 'x.npz' where name = 'b'") == (W.nbytes, False)
    assert outcome("stats 'x.npz' order by l2") == (0, True)
    assert outcome("list 'x.npz'") == (0, False)
    assert outcome("stats 'x.npz' into 'x.csv'") == (2 * W.nbytes, False)
    assert outcome("set shortcuts = false; stats 'x.npz'") == (2 * W.nbytes, False)
