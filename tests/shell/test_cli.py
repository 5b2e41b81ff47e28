import codecs
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.commands import TENSORQL, tensorql, tensorql_process

from tensorql import __version__
from tensorql.shell import cli
from tensorql.shell.streams import read_script

AUDIT = "-- an audit\ndiff $ref $act\n  expect max_abs <= $tol label 'naïve';\nstats $act expect n_nan = 0;\n"
PARAMETERS = ["--param", "ref=ref.safetensors", "--param", "act=act.safetensors"]


@pytest.fixture(autouse=True)
def pair(_away_from_the_users_files):
    ref = {"enc.w": np.ones(4, np.float32), "slat.w": np.arange(6, dtype=np.float32).reshape(2, 3)}
    act = {name: values.copy() for name, values in ref.items()}
    act["slat.w"][1, 2] = 5.5
    save_file(ref, "ref.safetensors")
    save_file(act, "act.safetensors")
    Path("audit.tql").write_text(AUDIT, "utf-8")


def records(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_the_main_job():
    script = (
        "ingest 'ref.safetensors' as ref; ingest 'act.safetensors' as act; diff ref act having max_abs>1e-3"
    )
    outcome = tensorql("-c", script, "--format", "json")
    assert outcome.code == 0
    assert [record["statement"] for record in records(outcome)] == ["ingest", "ingest", "diff"]
    assert [(row["name"], row["max_abs"]) for row in records(outcome)[2]["rows"]] == [("slat.w", 0.5)]


def test_csv_holds_rows_and_nothing_else():
    outcome = tensorql(
        "--format", "csv", "-c", "ingest 'ref.safetensors' as ref; list ref select name, numel"
    )
    assert outcome.out == "name,numel\nenc.w,4\nslat.w,6\n"
    assert "ingested" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["act.safetensors"], 1),
        (["ref.safetensors"], 0),
        (["act.safetensors", "--where", "prefix='enc'"], 0),
        (["act.safetensors", "--where", "prefix='typo'"], 1),
        (["act.safetensors", "--where", "prefix='slat' # a comment"], 1),
        (["act.safetensors", "--expect", "max_abs<=0.5"], 0),
        (["act.safetensors", "--expect", ""], 2),
        (["act.safetensors", "--with", "atol=1", "--allow", "extra"], 0),
        (["absent.safetensors"], 2),
        ([], 2),
    ],
)
def test_diff_exit_codes(arguments, code):
    outcome = tensorql("diff", "ref.safetensors", *arguments)
    assert outcome.code == code
    assert "Traceback" not in outcome.err
    assert not os.path.exists("tensorql.zarr")


def test_options_go_before_or_after_the_command(monkeypatch):
    assert tensorql("--store", "s.zarr", "ingest", "ref.safetensors", "--as", "my ref").code == 0
    assert tensorql("ingest", "act.safetensors", "--as", "my ref", "--store", "s.zarr").code == 2
    monkeypatch.setenv("TENSORQL_STORE", "s.zarr")
    assert tensorql("ingest", "act.safetensors", "--as", "my ref", "--replace", "--quiet") == (0, "", "")
    outcome = tensorql(
        "--format", "csv", "--workers", "1", "diff", "my ref", "act.safetensors", "--format", "json"
    )
    assert records(outcome)[0]["passed"] is True


def test_a_failed_gate_lets_the_script_go_on_to_its_verdict():
    outcome = tensorql(
        "run", "audit.tql", *PARAMETERS, "--param", "tol=1e-3", "--junit", "junit", "--report", "r.md"
    )
    assert outcome.code == 1
    failed, worst, passed, headline = outcome.out.splitlines()[-4:]
    assert failed == "FAIL  naïve: 1 of 2 rows failed"
    assert "slat.w" in worst
    assert worst.endswith("at [1,2] ref 5, act 5.5")
    assert passed == "PASS  n_nan = 0: 2 rows checked"
    assert headline == "FAILED: 1 of 2 gates failed"
    root = ElementTree.parse("junit").getroot()
    assert (root.get("tests"), root.get("failures")) == ("4", "1")
    assert Path("r.md").read_text("utf-8").startswith("### FAILED: 1 of 2 gates failed")
    assert tensorql("run", "audit.tql", *PARAMETERS, "--param", "tol=0.5").code == 0


def test_an_error_stops_the_script_and_replaces_an_old_report():
    gate = "diff 'ref.safetensors' 'ref.safetensors' expect bitwise"
    outcome = tensorql("-c", f"{gate}; list nope; ingest 'ref.safetensors' as ref", "--junit", "out.xml")
    assert outcome.code == 2
    assert outcome.err.startswith("error: unknown snapshot 'nope'\n")
    assert ElementTree.parse("out.xml").getroot().get("errors") == "1"
    assert not os.path.exists("tensorql.zarr")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "bad.tql"], "bad.tql:2:1"),
        (["run", "absent.tql"], "cannot read 'absent.tql'"),
        (["run", "ref.safetensors"], "is not a script"),
        (["run", "audit.tql", *PARAMETERS], "--param tol=VALUE"),
        (["run", "audit.tql", "--param", "tol"], "is not NAME=VALUE"),
        (["run", "audit.tql", *PARAMETERS, "--param", "tol=0,5"], "point"),
        (["-c", "ingest 'ref.safetensors' as ref", "--report", "out.txt"], "which kind of report"),
        (["-c", "list ‘ref.safetensors’"], "curly quote"),
        (["-c", "vacuum", "--memory", "lots"], "not a size"),
        (["-c", "vacuum", "--workers", "0"], "workers must be"),
        (["-c", "vacuum", "run", "audit.tql"], "-c does not go with"),
        (["worst", "ref.safetensors", "act.safetensors"], 'tensorql -c "worst ref act"'),
        (["audit.tql"], "tensorql run audit.tql"),
        (["help", "metrix"], "did you mean 'metrics'?"),
    ],
)
def test_mistakes_exit_2_before_anything_runs(arguments, complaint):
    Path("bad.tql").write_text("ingest 'ref.safetensors' as ref;\ndif ref ref")
    outcome = tensorql(*arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert complaint in outcome.err
    assert "Traceback" not in outcome.err
    assert not os.path.exists("tensorql.zarr")


def test_a_bug_is_not_taken_for_a_failed_gate(monkeypatch):
    monkeypatch.setattr("tensorql.shell.shell.draw_answer", lambda *_: 1 / 0)
    outcome = tensorql("-c", "list 'ref.safetensors'")
    assert outcome.code == 2
    assert "ZeroDivisionError" in outcome.err


@pytest.mark.parametrize(
    "saved",
    [
        AUDIT.encode("utf-8-sig"),
        AUDIT.encode("utf-16"),
        codecs.BOM_UTF16_BE + AUDIT.encode("utf-16-be"),
        AUDIT.encode("utf-16-le"),
        AUDIT.encode("utf-32"),
        AUDIT.encode("cp1252"),
        AUDIT.replace("\n", "\r\n").encode() + b"\x1a",
        AUDIT.replace("\n", "\r").encode(),
        AUDIT.replace(" ", "\u00a0").encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "no mark", "utf-32", "cp1252", "dos", "cr", "nbsp"],
)
def test_a_script_means_the_same_however_it_was_saved(saved):
    Path("saved.tql").write_bytes(saved)
    clean, other = (
        tensorql("run", name, *PARAMETERS, "--param", "tol=0") for name in ("audit.tql", "saved.tql")
    )
    assert other[:2] == clean[:2]
    assert "naïve" in other.out


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
@pytest.mark.parametrize("script", [";", "list 'é'", "list\u00a0a", "list a # ±µ×÷§", "list a label '€ 5'"])
def test_a_short_script_is_decoded_exactly(script, encoding, capsys):
    Path("short.tql").write_bytes(script.encode(encoding))
    assert read_script("short.tql") == script
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252" and not script.isascii())


def test_odd_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.rename("act.safetensors", "it's ä [1] $x.SAFETENSORS")
    outcome = tensorql("diff", "~/ref.safetensors", "it's ä [1] $x.SAFETENSORS", "--report", "~/new/ö r.JSON")
    assert outcome.code == 1
    assert json.loads((tmp_path / "new/ö r.JSON").read_text())["rows"][0]["name"] == "slat.w"


def test_a_script_on_stdin_with_an_ascii_locale_and_no_home():
    save_file({"größe": np.ones(1, np.float32)}, "names.safetensors")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "HOME": os.devnull}
    options = {"input": "list 'names.safetensors' where name='größe' select name".encode("utf-16")}
    assert tensorql_process("--format", "csv", env=os.environ | locale, **options) == (0, "name\ngröße\n", "")
    table = tensorql_process(env=os.environ | locale, **options)
    assert table.out.startswith("name\n-----\ngr\\xf6\\xdfe\n")


def test_a_reader_that_leaves_early_changes_neither_the_verdict_nor_the_reports():
    script = "list 'ref.safetensors'; diff 'ref.safetensors' 'act.safetensors' expect bitwise"
    reader, writer = os.pipe()
    os.close(reader)
    command = [*TENSORQL, "-c", script, "--junit", "out.xml", "--quiet"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
    assert os.path.exists("out.xml")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*TENSORQL, "-c", "list 'ref.safetensors'"], stdout=full, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (2, b"error: cannot write the output: No space left on device\n")


def test_an_interrupt_exits_130():
    np.lib.format.open_memmap("big.npy", "w+", np.float32, (1 << 33,))  # Sparse: it takes no room.
    command = [*TENSORQL, "-c", "list 'big.npy'; set kernel='numpy'; stats 'big.npy'"]
    default_interrupt = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "preexec_fn": default_interrupt}
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err.strip()) == (130, b"interrupted")


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *TENSORQL[1:], *arguments], capture_output=True
    )
    assert done.returncode == 0
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.decode().splitlines()}


def test_small_jobs_load_no_heavy_library():
    heavy = {"rich", "prompt_toolkit", "llvmlite", "zarr", "dask", "ml_dtypes", "torch", "fsspec"}
    assert not imported_by("--help") & {"numpy", "lark", *heavy}
    assert imported_by("diff", "ref.safetensors", "ref.safetensors") & {"numpy", *heavy} == {"numpy"}


def test_the_flags_are_a_promise():
    def flags(command):
        return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}

    shared = {"--store", "--format", "--workers", "--memory", "--scheduler", "--quiet"}
    reporting = {*shared, "--junit", "--report", "--strict"}
    comparing = {*reporting, "--where", "--expect", "--allow", "--with", "--align"}
    assert flags(cli.tensorql) == {*reporting, "-c", "--command", "--param", "--version"}
    assert {name: flags(command) for name, command in cli.tensorql.commands.items()} == {
        "run": {*reporting, "--param"},
        "diff": comparing,
        "locate": {
            *("--text", "--inputs", "--runtime", "--precision", "--exclude", "--trust-remote-code"),
            *("--report", "--junit", "--format", "--quiet"),
        },
        "impact": {
            *("--text", "--inputs", "--budget", "--recipe", "--trust-remote-code"),
            *("--report", "--junit", "--format", "--quiet"),
        },
        "invariance": {
            *("--text", "--inputs", "--check", "--precision", "--trust-remote-code"),
            *("--report", "--junit", "--format", "--quiet"),
        },
        "why": {*comparing, "--against", "--base"},
        "ingest": {*shared, "--as", "--replace"},
        "hook-diff": {*shared, "--reference", "--actual", "--prefix"}
        | {"--fail-max-abs", "--fail-mean-abs", "--fail-rmse"}
        | {"--allow-missing", "--allow-shape-mismatch", "--allow-extra"},
        "help": set(),
        "completion": set(),
    }


def test_version_and_shell_completion():
    assert tensorql("--version").out == f"tensorql {__version__}\n"
    assert "_TENSORQL_COMPLETE=zsh_complete" in tensorql("completion", "zsh").out
    asking = {"_TENSORQL_COMPLETE": "bash_complete", "COMP_WORDS": "tensorql diff --form", "COMP_CWORD": "2"}
    assert tensorql_process(env=os.environ | asking).out == "plain,--format\n"
