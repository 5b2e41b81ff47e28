"""The plugin, through real runs of pytest in a project of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import safetensors.numpy

import tensorql

XDIST = ("-p", "xdist.plugin", "-n", "2")
both_ways = pytest.mark.parametrize(
    "flags", [pytest.param((), id="plain"), pytest.param(XDIST, id="xdist", marks=pytest.mark.heavy)]
)
MODEL = """
    import os
    import numpy as np

    WEIGHT = np.random.default_rng(0).standard_normal((16, 16), np.float32)

    def test_changing(tensor_regression):
        weight = WEIGHT.T if os.path.exists("bug") else WEIGHT
        tensor_regression.check({"weight": weight, "bias": WEIGHT[0]}, expect="rel_l2 < 1e-5")

    def test_noisy(tensor_regression):
        noise = 1e-6 * os.path.exists("bug")
        tensor_regression.check(WEIGHT * (1 + noise), expect="rel_l2 < 1e-5", compact=True)
"""


def write(path, code):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(dedent(code), "utf-8")


def run(*flags):
    """The exit code and the output. It is the same whether or not TensorQL is installed."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")} | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(tensorql.__file__).parents[1]),
    }
    command = [sys.executable, "-m", "pytest", "-p", "tensorql.regression.hooks", "--basetemp=.tmp", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    return done.returncode, done.stdout + done.stderr


def listed(word, output):
    return re.findall(rf"^{word} (\S+)\.safetensors$", output, re.MULTILINE)


def baselines(folder="__tensors__"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*.safetensors")}


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


@both_ways
def test_the_life_of_a_baseline(flags):
    write("test_model.py", MODEL)
    write(".gitignore", ".tmp\n__pycache__\n")
    code, output = run(*flags)
    assert code == 1 and "2 failed" in output and "--tensorql-update-new" in output
    assert not Path("__tensors__").exists()

    code, output = run(*flags, "--tensorql-update-new")
    assert code == 0
    assert listed("recorded", output) == [f"__tensors__/test_model/test_{x}" for x in ("changing", "noisy")]
    recorded = baselines()
    weight = safetensors.numpy.load(recorded["test_model/test_changing.safetensors"])["weight"]
    assert np.array_equal(weight, np.random.default_rng(0).standard_normal((16, 16), np.float32))
    git("init")
    git("add", ".")
    git("commit", "-m", "Record")
    for path in recorded:
        os.remove(f"__tensors__/{path}")
    assert run(*flags, "--tensorql-update")[0] == 0
    assert git("status", "--porcelain") == ""

    Path("bug").touch()
    code, output = run(*flags, "--tensorql-update-new")
    assert code == 1 and "1 failed, 1 passed" in output and baselines() == recorded
    assert re.search(r"weight +differs", output) and "transposed" in output
    obtained = re.search(r"The obtained values are in (\S+)", output)[1]
    assert np.array_equal(safetensors.numpy.load_file(obtained)["weight"], weight.T)

    code, output = run(*flags, "--tensorql-update")
    assert code == 0 and listed("stale", output) == []
    assert git("diff", "--name-only") == "__tensors__/test_model/test_changing.safetensors\n"

    write("test_model.py", MODEL[: MODEL.index("def test_noisy")])
    code, output = run(*flags)
    assert code == 0 and listed("stale", output) == ["__tensors__/test_model/test_noisy"]
    assert len(baselines()) == 2


@both_ways
def test_only_what_is_certainly_unused_is_stale(flags):
    write("pytest.ini", "[pytest]\nmarkers = slow")
    write("test_needs_a_library.py", "import pytest\npytest.importorskip('no_such_library')")
    write("test_ignored.py", "def test_a(): pass")
    write("test_emptied.py", "")
    write(
        "test_states.py",
        """
        import pytest

        @pytest.fixture
        def broken(): raise OSError

        def test_passes(): pass
        def test_fails(): assert False
        def test_errors(broken): pass
        def test_skips(): pytest.skip()
        @pytest.mark.xfail
        def test_xfails(): assert False
        @pytest.mark.slow
        def test_deselected(): pass
        @pytest.mark.parametrize("device", [])
        def test_devices(device): pass
        @pytest.mark.parametrize("size", [1])
        def test_sizes(size): pass
        """,
    )
    stale = ["sub/__tensors__/test_gone/test_a", "__tensors__/test_emptied/test_a"]
    stale += [f"__tensors__/test_states/test_{x}" for x in ("passes", "passes@old", "removed", "sizes[2]")]
    kept = [f"__tensors__/test_{x}/test_a" for x in ("needs_a_library", "ignored")]
    tests = ("fails@2", "errors", "skips", "xfails", "deselected", "devices[cuda]")
    for path in [*stale, *kept, *(f"__tensors__/test_states/test_{x}" for x in tests)]:
        write(f"{path}.safetensors", "")
    assert listed("stale", run(*flags, "-m", "not slow", "--ignore=test_ignored.py")[1]) == sorted(stale)
    for narrowed in (["-k", "passes"], ["test_states.py::test_passes"], ["--lf"], ["-x"])[
        : 1 if flags else 4
    ]:
        output = run(*flags, *narrowed)[1]
        assert "stale" not in output and re.search(r"1 (passed|failed)", output)


@pytest.mark.heavy
def test_each_test_and_check_has_a_file_of_its_own():
    code = """
        import pytest

        IDS = ["a/b", "a_b", "a b", "A_B", "../up", "{step}", "x::y", "é", "*", "a@2", "n" * 300, "n" * 301]

        @pytest.mark.parametrize("number", range(len(IDS)), ids=IDS)
        def test_odd(tensor_regression, number):
            tensor_regression.check(number + len(__file__))

        class TestOne:
            def test_it(self, tensor_regression):
                tensor_regression.check(1)
                tensor_regression.check(2, name="cache")
                tensor_regression.check(3)
                with pytest.raises(Exception, match="two checks named 'cache'"):
                    tensor_regression.check(2, name="cache")

        class TestTwo(TestOne):
            pass
    """
    write("pytest.ini", "[pytest]\ntensorql_baselines = golden {step}\naddopts = --import-mode=importlib")
    write("a/test_same.py", code)
    write("bb/test_same.py", code)
    assert run("--tensorql-update")[0] == 0
    files = baselines("golden {step}")
    assert len({path.lower() for path in files}) == 2 * (12 + 6)
    assert {f"a/test_same/TestTwo.test_it{x}.safetensors" for x in ("", "@2", "@cache")} < files.keys()
    assert "bb/test_same/test_odd[a_b].safetensors" in files
    os.remove("bb/test_same.py")
    code, output = run()
    assert code == 0 and "14 passed" in output
    assert output.count("\nstale ") == output.count("\nstale golden {step}/bb/test_same/") == 18


def test_a_run_that_does_not_use_it_imports_nothing_heavy():
    write(
        "conftest.py",
        """
        import sys

        def pytest_unconfigure():
            watched = {"numpy", "lark", "tensorql.connection", "tensorql.regression.hooks"}
            print(sorted(watched & sys.modules.keys()))
        """,
    )
    write("test_plain.py", "def test_it(): pass")
    assert run()[1].endswith("['tensorql.regression.hooks']\n")


@pytest.mark.heavy
def test_baselines_in_object_storage(tmp_path_factory):
    from support.seaweed import BUCKET, Seaweed, pointed_at

    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    write("pytest.ini", f"[pytest]\ntensorql_baselines = {BUCKET}/golden")
    write("test_model.py", MODEL)
    try:
        with pointed_at(server.port):
            assert run("--tensorql-update")[0] == 0
            server.fs.pipe_file(f"{BUCKET}/golden/test_model/test_old.safetensors", b"old")
            Path("bug").touch()
            output = run()[1]
    finally:
        server.stop()
    assert "1 failed, 1 passed" in output and "transposed" in output
    assert listed("stale", output) == [f"{BUCKET}/golden/test_model/test_old"]
