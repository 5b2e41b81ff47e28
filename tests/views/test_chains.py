"""A chain of views, each of which names the one before several times, costs as much as its length."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from support.views import Counting, ar, arrays_of, snapshot_of, values_of, view

from tensorql.core.dtypes import FLOAT32

N_VIEWS = 50
EARLIER = "tensor('w', snapshot='earlier')"


def chain(snapshot, steps, n_views=N_VIEWS):
    for _ in range(n_views):
        snapshot = view(snapshot, steps, earlier=snapshot)
    return snapshot


@pytest.mark.parametrize(
    ("expression", "oracle"),
    [
        (f"{EARLIER} * 0.9", lambda w: w * 0.9),
        (f"x * 0.25 + {EARLIER} * 0.5", lambda w: w * 0.25 + w * 0.5),
        ("(x + x) / 3", lambda w: (w + w) / 3),
        (f"x + transpose({EARLIER})", lambda w: w + w.T),
        (f"x - roll({EARLIER}, 1, axis=0)", lambda w: w - np.roll(w, 1, axis=0)),
        (f"where(x > 3, {EARLIER}, x / 2)", lambda w: np.where(w > 3, w, w / 2)),
    ],
)
def test_its_values_are_those_of_numpy(expression, oracle):
    n_views = 25  # Up to four operations each are within the limit on depth.
    expected = ar(4, 4)
    tensor = chain(snapshot_of({"w": expected}), f"map 'w' to {expression}", n_views).tensor(0)
    for _ in range(n_views):
        expected = oracle(expected)
    np.testing.assert_array_equal(values_of(pickle.loads(pickle.dumps(tensor))), expected)


@pytest.mark.parametrize("shape", [(4,), (1 << 20,)])
def test_its_source_is_read_a_few_times(shape):
    source = Counting(FLOAT32, shape)
    values = values_of(chain(snapshot_of({"w": source}), f"map 'w' to (x + {EARLIER}) / 4").tensor(0))
    assert (values == 0.5**N_VIEWS).all()
    assert len(source.reads) <= 2 * N_VIEWS


def test_two_tensors_may_feed_each_other():
    steps = "derive 's' from tensor('a') + tensor('b') | skip 'a' | rename 'b' to 'a' | rename 's' to 'b'"
    start = snapshot_of({"a": np.array([0]), "b": np.array([1])})
    assert arrays_of(chain(start, steps))["a"].tolist() == [12_586_269_025]


def test_a_later_read_sees_a_changed_array():
    array = np.ones(2)
    tensor = chain(snapshot_of({"w": array}), "map 'w' to x + x").tensor(0)
    assert values_of(tensor)[0] == 2.0**N_VIEWS
    array[0] = 0
    assert values_of(tensor)[0] == 0


def test_its_identity_is_small_and_tells_the_sources_apart():
    def identity(source):
        return chain(replace(snapshot_of({"w": ar(2)}), identity=source), f"map 'w' to {EARLIER}").identity

    first = identity(b"file")
    assert len(repr(first)) < 200 * N_VIEWS
    assert len({first, identity(b"file"), identity(b"other")}) == 2
