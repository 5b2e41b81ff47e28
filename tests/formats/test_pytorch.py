import argparse
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from support.formats import (
    assert_reads_as,
    column,
    from_torch,
    read_all,
    save_on_two_ranks,
    small_model,
    write_distributed,
)

import tensorql as tql
from tensorql.formats.source import open_source

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def saved(content, **options):
        torch.save(
            content, tmp_path / "saved.pt", _use_new_zipfile_serialization=request.param == "zip", **options
        )
        return tmp_path / "saved.pt"

    return saved


def as_numpy(tensors):
    return {name: from_torch(tensor) for name, tensor in tensors.items()}


def rezipped(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("again.pt"), "w", compression) as new:
        for name in reversed(old.namelist()):
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return path.with_name("again.pt")


@pytest.mark.parametrize("protocol", [2, 4])
def test_views_of_one_storage_equal_their_plain_twins(save, protocol):
    base, waves = torch.arange(120.0).reshape(4, 5, 6), torch.randn(3, 2, dtype=torch.complex64)
    views = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3:],
        "row": base[2],
        "element": base[3, 4, 5],
        "expanded": base[0, :, :1].expand(2, 5, 7),
        "overlapping": base.reshape(-1).unfold(0, 5, 2),
        "conjugate": waves.conj(),
        "negative": torch.randn(2, dtype=torch.complex64).conj().imag,
    }
    path = save(views, pickle_protocol=protocol)
    assert_reads_as(path, as_numpy(views))
    assert tql.diff(path, as_numpy(views)).summary["equal"] == len(views)


def test_a_training_checkpoint_against_its_model_part(save):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    extras = {"step": torch.tensor(7), "epoch": 3, "args": argparse.Namespace(lr=0.1), "best": np.float64(1)}
    path = save({"model": model.state_dict(), "optim": optimizer.state_dict(), **extras})
    statuses = {row["name"]: row["status"] for row in tql.diff(path, {"model": model.state_dict()}).rows}
    moments = [f"optim.state.{n}.{part}" for n in (0, 1) for part in ("step", "exp_avg", "exp_avg_sq")]
    assert statuses == dict.fromkeys([*moments, "step"], "missing") | {
        "model.weight": "equal",
        "model.bias": "equal",
    }


def test_a_bare_tensor_takes_the_stem_and_a_list_its_positions(save):
    assert list(read_all(save(torch.ones(2)))) == ["saved"]
    assert list(read_all(save([torch.ones(2), {(1, "a"): torch.ones(1)}]))) == ["0", "1.1.a"]
    assert "holds no tensors" in open_source(save({"epoch": 1})).warnings[0]


def test_keys_that_join_to_one_name_are_an_error(save):
    with pytest.raises(tql.TensorQLError, match="two tensors named 'a.b'"):
        open_source(save({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}))


def test_a_whole_module_reads_like_the_live_one(save):
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1), torch.nn.Sequential(torch.nn.BatchNorm1d(3)))
    model.__dict__["owner"] = argparse.Namespace(model=model)
    assert_reads_as(save(model), as_numpy(model.state_dict()))
    assert column(save(model), "kind")["0.weight"] == "param"


def test_torchscript(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3)).eval()
    torch.jit.script(model).save(tmp_path / "script.pt")
    assert_reads_as(tmp_path / "script.pt", as_numpy(model.state_dict()))
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "frozen.pt")
    assert sorted(array.shape for array in read_all(tmp_path / "frozen.pt").values()) == [(3,), (3, 2)]


def test_pickled_code_does_not_run(save, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert list(read_all(save({"w": torch.ones(1), "x": MakesAFolder()}))) == ["w"]
    assert not (tmp_path / "made").exists()
    pickle.loads(pickle.dumps(MakesAFolder()))
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_arrays_in_a_checkpoint(save, protocol):
    arrays = {
        "c": np.arange(6.0).reshape(2, 3),
        "f": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "e": np.ones(0),
    }
    assert_reads_as(save(arrays, pickle_protocol=protocol), arrays)


def test_quantised_tensors_are_dequantised(save):
    real = torch.randn(3, 4)
    tensors = {
        "whole": torch.quantize_per_tensor(real, 0.1, 100, torch.quint8),
        "channels": torch.quantize_per_channel(
            real, torch.rand(4) / 9 + 0.01, torch.arange(4), 1, torch.qint8
        ),
    }
    assert_reads_as(save(tensors), {name: tensor.dequantize().numpy() for name, tensor in tensors.items()})
    assert column(save(tensors), "storage") == {"whole": "quint8", "channels": "qint8"}


def test_a_tensor_with_attributes_is_read_and_those_without_values_are_unchecked(save):
    tagged = torch.ones(2)
    tagged.note = "x"
    path = save({"tagged": tagged, "sparse": torch.eye(3).to_sparse(), "meta": torch.empty(4, device="meta")})
    assert open_source(path).catalog.shape.tolist() == [(2,), (3, 3), (4,)]
    assert [row["status"] for row in tql.diff(path, path).rows] == ["unchecked", "unchecked", "equal"]


def test_an_archive_that_was_zipped_again(tmp_path):
    torch.save({"w": torch.arange(6.0).reshape(2, 3).T}, path := tmp_path / "x.pt")
    expected = {"w": np.arange(6, dtype=np.float32).reshape(2, 3).T}
    assert_reads_as(rezipped(path, compression=zipfile.ZIP_DEFLATED), expected)

    def to_big_endian(name, data):
        swapped = np.frombuffer(data, np.float32).byteswap().tobytes() if name.endswith("data/0") else data
        return b"big" if name.endswith("byteorder") else swapped

    assert_reads_as(rezipped(path, to_big_endian), expected)
    with pytest.raises(tql.TensorQLError, match="its storage '0' is missing"):
        open_source(rezipped(path, lambda name, data: None if name.endswith("data/0") else data))
    with pytest.raises(tql.TensorQLError, match="past the end of its storage"):
        open_source(rezipped(path, lambda name, data: data[:-1] if name.endswith("data/0") else data))


def test_a_sharded_index(tmp_path):
    for name in "ab":
        torch.save({name: torch.ones(2)}, tmp_path / f"{name}.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}})
    )
    torch.save({"state": torch.ones(1)}, tmp_path / "optimizer.pt")
    weights = dict.fromkeys("ab", np.ones(2, np.float32))
    assert_reads_as(tmp_path, weights | {"optimizer.state": np.ones(1, np.float32)})


def test_a_checkpoint_of_two_ranks_is_joined(tmp_path):
    arrays = small_model() | {"uneven": np.arange(15.0).reshape(5, 3), "step": np.array(3)}
    np.savez(tmp_path / "x.npz", **arrays)
    folder = save_on_two_ranks(tmp_path / "x.npz", tmp_path / "checkpoint")
    assert_reads_as(folder, arrays)
    (folder / "__1_0.distcp").unlink()
    with pytest.raises(tql.TensorQLError, match="__1_0.distcp"):
        open_source(folder)


def test_a_distributed_save_that_did_not_finish(tmp_path):
    (write_distributed(tmp_path, small_model()) / ".metadata").unlink()
    with pytest.raises(tql.TensorQLError, match="did not finish"):
        open_source(tmp_path)
