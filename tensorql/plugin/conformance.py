"""These checks say what every format must do. Any test runner can call them.

Each of `CHECKS` takes a `Sample` and an empty folder, and raises `AssertionError` if the reader falls short.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field
from pathlib import Path

import fsspec
import numpy as np

from tensorql.connection import connect
from tensorql.core.boxes import Shape
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.formats.registry import SourceLedger
from tensorql.formats.source import find, format_of, open_source
from tensorql.io.location import locate
from tensorql.plugin.samples import Arrays, assert_reads_as, random_array, read_all, require, values

__all__ = ["CHECKS", "Sample", "check_place"]

Place = Callable[[Path, float], Path]
"""A `Place` writes a source into an empty folder, with a number in one place, and returns its path."""


@dataclass(frozen=True)
class Sample:
    """A `Sample` says how to write a format, best with its own library, and what the format can hold."""

    format: str
    write: Callable[[Path, Arrays], Path]
    """`write` writes named arrays into an empty folder, and returns the path to open."""
    dtypes: Sequence[str] = ("float32",)
    shapes: Sequence[Shape] = ((), (0, 3), (7,), (3, 4, 5))
    name: str = "{}"
    """`name` is what a tensor is called when read, with `{}` for the name that it was written under."""
    places: Mapping[str, Place] = field(default_factory=dict)
    """`places` holds every other place where the format can hold a number, by a part of its reported name."""
    one_tensor: bool = False
    """`one_tensor` says whether a source holds just one tensor."""
    named_by_path: bool = False
    """`named_by_path` says whether the source's own name matters, as it does for a bare array or a split
    file.
    """
    remote: bool = True

    def written(self, folder: Path, arrays: Arrays) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        return self.write(folder, arrays)

    def named(self, arrays: Arrays) -> dict[str, Array]:
        return {self.name.format(name): array for name, array in arrays.items()}

    def model(self, seed: int = 0) -> dict[str, Array]:
        """Return a few tensors of the first floating type, with as many axes as the format takes."""
        axes = max(map(len, self.shapes))
        dtype = "float32" if "float32" in self.dtypes else next(one for one in self.dtypes if "float" in one)
        shapes = {"embed.weight": (40, 32), "layers.0.bias": (32,), "layers.1.weight": (8, 4, 32)}
        listed = list(shapes.items())[-1 if self.one_tensor else 0 :]
        return {
            name: random_array(dtype, shape[-axes:], seed + at) for at, (name, shape) in enumerate(listed)
        }


def every_dtype_and_shape_reads_to_the_bit(sample: Sample, folder: Path) -> None:
    usual = list(sample.model().values())[-1]
    arrays = {f"of_{dtype}.w": random_array(dtype, (5, 3)[: usual.ndim]) for dtype in sample.dtypes}
    arrays |= {f"shape.{at}": random_array(usual.dtype, shape) for at, shape in enumerate(sample.shapes)}
    arrays["special"] = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45]).astype(usual.dtype)
    for number, some in enumerate(
        [{name: arrays[name]} for name in arrays] if sample.one_tensor else [arrays]
    ):
        path = sample.written(folder / f"source-{number}", some)
        found = format_of(find(locate(str(path)), SourceLedger()))
        require(found and found.name == sample.format, f"it is taken for {found and found.name}")
        assert_reads_as(path, sample.named(some))


def a_diff_finds_one_changed_element_in_place_and_ingested(sample: Sample, folder: Path) -> None:
    arrays = sample.model()
    path = sample.written(folder / "a b ü", arrays)
    changed = arrays["layers.1.weight"]
    index = [7, 3, 30][-changed.ndim :]
    changed[tuple(index)] += 1
    with connect(folder / "store") as db:
        db.ingest(path, "stored")
        for ref in (path, "stored"):
            query = "diff $ref $act having n_diff > 0 select worst_index"
            result = db.query(query, ref=ref, act=sample.named(arrays))
            require([row["worst_index"] for row in result.rows] == [index], f"the diff finds {result.rows}")
            require(result.summary["equal"] == len(arrays) - 1, "the other tensors are not equal")


def the_format_is_told_by_content(sample: Sample, folder: Path) -> None:
    path = sample.written(folder / "made", sample.model())
    for name in () if sample.named_by_path else ("X.BIN", "x.npy", "x"):
        path = path.rename(path.with_name(name))
        assert_reads_as(path, sample.named(sample.model()))
    assert_reads_as(path, sample.named(sample.model()))


def identity_follows_the_values_and_inputs_cover_the_files(sample: Sample, folder: Path) -> None:
    path = sample.written(made := folder / "made", sample.model())
    before = open_source(path)
    require(
        before.identity == open_source(path).identity, "its identity changes from one opening to the next"
    )
    for file in _files_in(made):
        require(any(map(file.is_relative_to, before.inputs)), f"'{file}' was not got through the candidate")
    shutil.rmtree(made)
    sample.written(made, sample.model(seed=9))
    require(before.identity is None or before.identity != open_source(path).identity, "a rewrite goes unseen")


def a_file_cut_short_is_an_error_or_unchecked_and_never_a_wrong_value(sample: Sample, folder: Path) -> None:
    path = sample.written(folder, sample.model())
    expected = sample.named(sample.model())
    noticed = 0
    for file, length in _cut_short(folder):
        try:
            read = read_all(path)
        except TensorQLError as error:
            require(str(folder) in str(error), f"the error does not name the file: {error}")
            noticed += 1
            continue
        sound = (isinstance(one, str) or np.array_equal(one, expected[name]) for name, one in read.items())
        require(
            read.keys() == expected.keys() and all(sound), f"'{file}' is misread when cut to {length} bytes"
        )
        noticed += any(isinstance(one, str) for one in read.values())
    require(noticed >= 3, "files that were cut short go unnoticed")


def a_source_rewritten_after_opening_never_gives_the_new_values(sample: Sample, folder: Path) -> None:
    snapshot = open_source(sample.written(made := folder / "made", sample.model()))
    old = sample.named(sample.model())
    shutil.rmtree(made)
    sample.written(made, sample.model(seed=9))
    for row, name in enumerate(snapshot.catalog.name):
        try:
            require(np.array_equal(values(snapshot.tensor(row)), old[name]), f"'{name}' has the new values")
        except TensorQLError as error:
            require(
                "changed while it was being read" in str(error), f"the error names another cause: {error}"
            )


def a_url_reads_like_a_path(sample: Sample, folder: Path) -> None:
    path = sample.written(folder, sample.model())
    expected = sample.named(sample.model())
    root = f"/{os.urandom(8).hex()}"
    memory = fsspec.filesystem("memory")
    memory.pipe({f"{root}/{file.relative_to(folder)}": file.read_bytes() for file in _files_in(folder)})
    try:
        assert_reads_as(f"memory:/{Path(root, path.relative_to(folder))}", expected)
    except TensorQLError as error:
        require(not sample.remote and "local" in str(error), f"it cannot be read from a URL: {error}")
    finally:
        memory.rm(root, recursive=True)


def everything_is_read_or_unchecked_or_named_as_unread(sample: Sample, folder: Path) -> None:
    """A NaN goes in a tensor, in each of the sample's places, and in a stray file of a folder."""

    def in_tensor(inside: Path, number: float) -> Path:
        arrays = sample.model()
        arrays["layers.1.weight"].flat[-1] = number
        return sample.written(inside, arrays)

    def in_stray_file(inside: Path, number: float) -> Path:
        path = sample.written(inside, sample.model())
        np.save(path / "stray.npy", np.array([number]))
        return path

    places: dict[str, Place] = {sample.name.format("layers.1.weight"): in_tensor, **sample.places}
    if sample.written(folder / "plain", sample.model()).is_dir():
        places["stray"] = in_stray_file
    for number, (name, place) in enumerate(places.items()):
        check_place(name, place, folder / f"place-{number}")


def check_place(name: str, place: Place, folder: Path) -> None:
    """A NaN there must be reported under `name`, and fail a strict gate, in place and ingested."""
    (folder / "clean").mkdir(parents=True)
    (folder / "broken").mkdir()
    clean = place(folder / "clean", 0.5)
    broken = place(folder / "broken", float("nan"))
    with connect(folder / "store") as db:
        db.ingest(broken, "stored")
        for source in (broken, "stored"):
            query = "diff $ref $act {} expect bitwise having status != 'equal' select name"
            usual, strict = (
                db.query(query.format(mode), ref=clean, act=source) for mode in ("", "with strict = true")
            )
            failed = [] if usual.passed else [row["name"] for row in usual.rows]
            reported = [*failed, *usual.summary["values_differ"], *usual.summary["unread"]]
            require(
                any(name in one for one in reported), f"a NaN in '{name}' goes unseen; reported: {reported}"
            )
            blamed = any(name in row["name"] for row in strict.rows)
            require(blamed and not strict.passed, f"a NaN in '{name}' does not fail a strict gate")


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _cut_short(folder: Path) -> Iterator[tuple[Path, int]]:
    for file in _files_in(folder):
        data = file.read_bytes()
        for length in (0, 9, len(data) // 2, len(data) - 1):
            file.write_bytes(data[:length])
            yield file, length
        file.write_bytes(data)


CHECKS: tuple[Callable[[Sample, Path], None], ...] = (
    every_dtype_and_shape_reads_to_the_bit,
    a_diff_finds_one_changed_element_in_place_and_ingested,
    the_format_is_told_by_content,
    identity_follows_the_values_and_inputs_cover_the_files,
    a_file_cut_short_is_an_error_or_unchecked_and_never_a_wrong_value,
    a_source_rewritten_after_opening_never_gives_the_new_values,
    a_url_reads_like_a_path,
    everything_is_read_or_unchecked_or_named_as_unread,
)
