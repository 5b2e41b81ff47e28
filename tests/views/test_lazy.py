import pickle

import ml_dtypes
import numpy as np
import pytest
from support.views import Counting, ar, snapshot_of, view

from tensorql.core.dtypes import FLOAT32
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Undecodable
from tensorql.lazy import LazySnapshot

ARRAY = ar(3, 4, 5, dtype=ml_dtypes.bfloat16)


def test_a_snapshot_is_a_mapping_in_default_order():
    lazy = LazySnapshot(snapshot_of({"w10": ARRAY, "w2": ar(1)}))
    assert list(lazy) == ["w2", "w10"] and "w2" in lazy and lazy.get("w3") is None
    assert repr(lazy["w10"]) == "<tensor 'w10': bfloat16 [3, 4, 5]>"
    with pytest.raises(TensorQLError, match="did you mean 'w10'"):
        lazy["w11"]


def test_a_name_at_several_coordinates_asks_for_a_pin():
    lazy = LazySnapshot(snapshot_of([("w", ar(1)), ("w", ar(1)), ("b", ar(1))], step=[3, 4, 3], rank=0))
    assert lazy["b"].shape == (1,)
    with pytest.raises(TensorQLError, match=r"NAME\[step=3\]"):
        lazy["w"]


@pytest.mark.parametrize(
    "key",
    [0, np.int64(-1), np.s_[1, 2, 3], np.s_[1, 2, 3, ...], np.s_[..., ::-2], np.s_[1:, :-1], np.s_[9:], ()],
)
def test_subscripts_are_numpys(key):
    got = LazySnapshot(snapshot_of({"w": ARRAY}))["w"][key]
    assert type(got) is type(ARRAY[key]) and got.dtype == ARRAY.dtype
    assert got.tolist() == ARRAY[key].tolist()


@pytest.mark.parametrize(
    "key", [3, [0, 1], None, True, 1.5, "a", np.s_[0, 0, 0, 0], np.s_[..., ...], np.s_[0.5:]]
)
def test_other_subscripts_are_refused(key):
    with pytest.raises(TensorQLError):
        LazySnapshot(snapshot_of({"w": ARRAY}))["w"][key]


def test_a_slice_reads_only_itself():
    source = Counting(FLOAT32, (1 << 20, 1 << 20))
    assert LazySnapshot(snapshot_of({"w": source}))["w"][7, :8].tolist() == [1] * 8
    assert source.reads == [8]


@pytest.mark.parametrize("array", [ar(3, 4), ar(), ar(0, 3), ARRAY], ids=lambda array: str(array.shape))
def test_numpy_and_dask_get_the_values(array):
    lazy = pickle.loads(pickle.dumps(LazySnapshot(snapshot_of({"w": array}))["w"]))
    for got in (np.asarray(lazy), lazy.to_dask().compute()):
        assert (got.dtype, got.shape, got.tolist()) == (array.dtype, array.shape, array.tolist())


def test_dask_chunks_follow_the_stored_order():
    source = Counting(FLOAT32, (1 << 14, 1 << 14))
    chunked = LazySnapshot(view({"w": source}, "map 'w' to transpose(x)"))["w"].to_dask()
    assert chunked.chunksize == (1 << 14, 256) and not source.reads
    assert chunked[:, :3].sum().compute() == 3 << 14


def test_an_undecodable_tensor_says_why():
    with pytest.raises(TensorQLError, match="'w' cannot be read: no decoder"):
        np.asarray(LazySnapshot(snapshot_of({"w": Undecodable(FLOAT32, (2,), "no decoder")}))["w"])
