"""One test's `tensor_regression`, run again and again without starting pytest."""

from pathlib import Path
from types import SimpleNamespace

from tensorql.regression.fixture import TensorRegression
from tensorql.regression.names import BaselineFolders
from tensorql.regression.stale import Usage

BASELINE = Path("__tensors__/test_model/test_it.safetensors")


def check(actual, update=False, **options):
    here = Path.cwd()
    flags = {"tensorql_update": update}
    config = SimpleNamespace(getoption=flags.get, invocation_params=SimpleNamespace(dir=here))
    item = SimpleNamespace(name="test_it", path=here / "test_model.py", listchain=list, config=config)
    temporary = SimpleNamespace(mktemp=here.joinpath)
    TensorRegression(item, BaselineFolders(None, here), Usage(), temporary).check(actual, **options)
