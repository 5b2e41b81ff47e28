"""Files from other projects' test folders, each against its own library."""

import numpy as np
import pytest
from support.formats import SAMPLES, assert_reads_as, from_torch

pytestmark = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason="the public sample files are not beside the checkout"
)


def samples(*suffixes):
    found = sorted(path for path in SAMPLES.rglob("*") if path.suffix in suffixes)
    return pytest.mark.parametrize("path", found, ids=[path.name for path in found])


@samples(".pt", ".pth")
def test_pytorch(path):
    torch = pytest.importorskip("torch")

    def flattened(value, name):
        if isinstance(value, torch.Tensor):
            yield ".".join(name) or path.stem, from_torch(value)
        elif isinstance(value, dict | list | tuple):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from flattened(child, [*name, str(key)])

    assert_reads_as(path, dict(flattened(torch.load(path, weights_only=True), [])))


@samples(".npy", ".npz")
def test_numpy(path):
    loaded = np.load(path)
    assert_reads_as(path, {path.stem: loaded} if path.suffix == ".npy" else dict(loaded))


@samples(".safetensors")
def test_safetensors(path):
    from safetensors.numpy import load_file

    assert_reads_as(path, load_file(path))


def test_orbax():
    tensorstore, item = pytest.importorskip("tensorstore"), SAMPLES / "orbax_v0" / "state"
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": f"file://{item}/"}}
    arrays = {
        name: tensorstore.open({**spec, "path": name}).result().read().result() for name in ("a", "b.c")
    }
    assert_reads_as(item, arrays)
    assert_reads_as(item.parent, {f"state.{name}": array for name, array in arrays.items()})
