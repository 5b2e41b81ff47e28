"""A pickle whose containers share their items gives few values, and hides nothing that is in them."""

import copy
import math

import pytest

from tensorql.formats.source import open_source


def doubled(item):
    for _ in range(40):
        item = [item, item]
    return item


def with_long_keys(item):
    for _ in range(40):
        item = {"a" * 500: item, "b" * 500: item}
    return item


def all_linked(item):
    lists = [[] for _ in range(20)]
    for one in lists:
        one.extend(lists)
    lists[-1].append(item)
    return lists


@pytest.fixture
def saved():
    torch = pytest.importorskip("torch")

    def opened(path, **content):
        torch.save({**content, "w": torch.ones(2)}, path)
        return open_source(path)

    return opened


@pytest.mark.parametrize("tangle", [doubled, with_long_keys, all_linked])
def test_a_nan_or_a_tensor_in_it_or_after_it_is_seen(saved, tangle):
    snapshot = saved("a.pt", inside=tangle([math.nan]), after=[tangle(1), math.nan])
    assert len(snapshot.plain_values) < 20_000
    assert sum(map(len, snapshot.plain_values)) < 10_000_000
    assert not snapshot.unread
    nans = {name.partition(".")[0] for name, value in snapshot.plain_values.items() if value != value}
    assert nans == {"inside", "after"}
    assert list(snapshot.catalog.name) == ["w"]


def test_a_difference_in_a_late_repeat_shows(saved):
    first, second = [1], [2]
    for path, last in (("a.pt", first), ("same.pt", first), ("b.pt", second)):
        saved(path, tangle=doubled([first, second]), last=last)
    assert open_source("a.pt").plain_values == open_source("same.pt").plain_values
    assert open_source("a.pt").plain_values != open_source("b.pt").plain_values


def test_ordinary_sharing_gives_the_values_of_copies(saved):
    config = {f"key{number}": [number, "text"] for number in range(50)}
    layers = [config] * 100
    assert (
        saved("a.pt", k=layers).plain_values == saved("b.pt", k=list(map(copy.deepcopy, layers))).plain_values
    )
