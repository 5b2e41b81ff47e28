"""An export that is killed, or meets a full disk, at each of its steps."""

import errno
import os
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
from support.formats import read_all

import tensorql as tql
from tensorql.io import atomic

every_format = pytest.mark.parametrize("file_format", ["safetensors", "npz", "zarr", "mindspore"])
with_and_without_an_old_one = pytest.mark.parametrize("replacing", [False, True])
STEPS = ("mkdir", "open", "pwrite", "fsync", "replace", "rename", "unlink", "rmdir")


def export(value, file_format, folder):
    source = {"a": np.full(3, value), "b": np.full((2, 2), value)}
    with tql.connect(f"{folder}.store") as db:
        db.query("export $source to $path with format=$f", source=source, path=f"{folder}/out", f=file_format)


def held(folder):
    """The one value that the export holds throughout; None if there is no export."""
    if not (folder / "out").exists():
        return None
    values = np.concatenate([array.reshape(-1) for array in read_all(folder / "out").values()])
    assert values.tolist() == [values[0]] * 7
    return values[0]


@every_format
@with_and_without_an_old_one
def test_a_full_disk_at_every_step(tmp_path, monkeypatch, file_format, replacing):
    folder = tmp_path / "work"
    for failing in count():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if replacing:
            export(1, file_format, folder)
        calls = count()

        def faulty(name, real, calls=calls, failing=failing):
            def call(*arguments, **options):
                needs_space = name != "open" or arguments[1] & os.O_CREAT
                if needs_space and next(calls) >= failing:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                if name == "pwrite":  # A disk that is filling up writes less than it was given.
                    return real(arguments[0], arguments[1][:200], arguments[2])
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in STEPS[:-2]:
                patch.setattr(os, name, faulty(name, getattr(os, name)))
            try:
                export(2, file_format, folder)
                break
            except tql.TensorQLError as error:
                assert f"cannot write '{folder}/out': No space left on device" in str(error)
        assert held(folder) in (1 if replacing else None, 2)
        assert os.listdir(folder) in ([], ["out"])
    assert failing > 5
    assert held(folder) == 2


# Forking after the imports makes a kill cost milliseconds.
KILLER = """
import os, signal, sys
from itertools import count
sys.path.insert(0, os.path.dirname(sys.argv[1]))
from test_interrupted import STEPS, export
file_format, root, replacing = sys.argv[2:]
export(0, file_format, f"{root}/warm")
for fatal in count():
    os.mkdir(folder := f"{root}/{fatal}")
    if replacing == "True":
        export(1, file_format, folder)
    if not (child := os.fork()):
        calls = count()
        for name in STEPS:
            def call(*arguments, real=getattr(os, name), **options):
                if next(calls) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **options)
            setattr(os, name, call)
        export(2, file_format, folder)
        os._exit(0)
    if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        print(fatal)
        break
"""


@every_format
@with_and_without_an_old_one
def test_a_kill_at_every_step(tmp_path, file_format, replacing):
    command = [sys.executable, "-c", KILLER, __file__, file_format, tmp_path, str(replacing)]
    environment = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(os.path.dirname(__file__)))}
    n_kills = int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    folders = [tmp_path / str(step) for step in range(n_kills)]
    assert {held(folder) for folder in folders} == {1 if replacing else None, 2}
    assert any(len(os.listdir(folder)) > replacing for folder in folders)
    for folder in folders:
        export(3, file_format, folder)
        assert (held(folder), os.listdir(folder)) == (3, ["out"])


def test_an_export_in_progress_is_not_cleared_by_another(tmp_path):
    with atomic.replacing(str(tmp_path / "out"), clear_abandoned=True) as draft:
        export(1, "npz", tmp_path)
        assert os.path.exists(draft)
