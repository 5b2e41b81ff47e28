import os
from collections import Counter

import pytest

from tensorql.jit.policy import using_compiler

# Processes that tests start inherit this, so their routines check each index too.
os.environ["TENSORQL_CHECK_BOUNDS"] = "1"
# The workers already use every core, and torch's threads would spin while they wait for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A process in which JAX has started its threads must not fork, as many other tests do.
RUNNING_JAX = ("test_docs.py", "test_jax_capture.py")


def pytest_collection_modifyitems(items):
    """Files with many tests come first, so that the workers finish together."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name in RUNNING_JAX, -counts[item.path]))


@pytest.fixture(autouse=True)
def _away_from_the_users_files(tmp_path, monkeypatch):
    """No test may touch a store in the checkout, or the one that the environment names."""
    monkeypatch.delenv("TENSORQL_STORE", raising=False)
    monkeypatch.delenv("COLUMNS", raising=False)  # readline sets it, and it would wrap printed results.
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _the_compiler_works():
    """numpy takes over from a kernel that fails to compile, so no other test would notice one."""
    yield
    with using_compiler():  # It raises if the compiler has failed in this process.
        pass
