"""What every format must do. A new format joins by an entry in `support.formats.CASES`."""

from dataclasses import replace

import numpy as np
import pytest
from support.formats import CASES

from tensorql.formats import registry
from tensorql.plugin import ByteTensor, Format, Snapshot, dtype_named
from tensorql.plugin.conformance import CHECKS, Sample

every_check = pytest.mark.parametrize("check", CHECKS)
SLOW = ("torch-export",)


def test_every_format_has_a_case():
    assert {case.format for case in CASES.values()} == {found.name for found in registry.formats()}


@every_check
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.heavy] * (name in SLOW)) for name in CASES]
)
def test_built_in_format(case, check, tmp_path):
    check(CASES[case].sample(), tmp_path)


def write_vector(folder, arrays, scale=1.0):
    """Magic, a scale, a count, and float32 values."""
    (array,) = arrays.values()
    (folder / "w.vec").write_bytes(b"VEC1" + np.array([scale, array.size], "<f4").tobytes() + array.tobytes())
    return folder / "w.vec"


def open_without_the_scale(candidate):
    count = int(np.frombuffer(candidate.content.read(8, 4), "<f4")[0])
    candidate.content.read(12, 4 * count)
    return Snapshot.of(
        [candidate.stem], [ByteTensor(dtype_named("float32"), (count,), candidate.content, 12)]
    )


def open_vector(candidate):
    scale = float(np.frombuffer(candidate.content.read(4, 4), "<f4")[0])
    return open_without_the_scale(candidate).with_values({"metadata.scale": scale})


VECTOR = Format(
    "vec", "a vector", lambda candidate: candidate.head.startswith(b"VEC1"), open_vector, cacheable=True
)
SAMPLE = Sample(
    "vec",
    write_vector,
    shapes=[(0,), (7,)],
    name="w",
    places={"scale": lambda folder, number: write_vector(folder, {"w": np.ones(2, "f4")}, number)},
    one_tensor=True,
    named_by_path=True,
)


@every_check
def test_a_plugin_can_use_the_suite(check, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_plugins", lambda: [VECTOR])
    check(SAMPLE, tmp_path)


def test_the_suite_fails_a_reader_that_drops_a_part_and_accepts_one_that_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_plugins", lambda: [replace(VECTOR, open=open_without_the_scale)])
    with pytest.raises(AssertionError, match="a NaN in 'scale' goes unseen"):
        CHECKS[-1](SAMPLE, tmp_path / "dropped")
    naming = replace(
        VECTOR, open=lambda found: open_without_the_scale(found).with_unread({"scale": "it is odd"})
    )
    monkeypatch.setattr(registry, "_plugins", lambda: [naming])
    CHECKS[-1](SAMPLE, tmp_path / "named")
