"""The loops that numba compiles keep a cache on disk. No state of that cache may cost the answer."""

import errno
import runpy
from pathlib import Path

import numba.core.caching
import pytest

SOURCE = "from tensorql.core.jit import jit\n@jit\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives the function afresh, as a new process would find it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    Path("loop.py").write_text(SOURCE)
    return lambda: runpy.run_module("loop")["double"]


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_damaged_cache_is_rebuilt(load, ending):
    assert load()(1) == 2
    (damaged,) = Path("cache").rglob(f"*.{ending}")
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert load()(2) == 4
    again = load()
    assert (again(3), len(again.stats.cache_hits)) == (6, 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("step", ["IndexDataCacheFile._open_for_write", "tempfile.TemporaryFile"])
def test_a_cache_that_cannot_be_written_is_done_without(load, monkeypatch, step, code):
    def refuse(*arguments, **options):
        raise OSError(code, "refused")

    monkeypatch.setattr(f"numba.core.caching.{step}", refuse)
    assert load()(4) == 8
    assert not list(Path().rglob("*.nbc"))
