"""A baseline is a safetensors file. What that format has no place for goes in its metadata."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tensorql.core.boxes import Box
from tensorql.core.dtypes import FLOAT64, Array, dtype_named
from tensorql.core.errors import TensorQLError, os_errors, some_of
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ArrayTensor, ByteTensor, Tensor
from tensorql.core.units import MIB
from tensorql.execution.executors.executor import Executor
from tensorql.formats.export.carried import METADATA_PREFIX
from tensorql.formats.export.run import export
from tensorql.formats.registry import SourceLedger
from tensorql.formats.safetensors.reader import is_safetensors, read_header
from tensorql.formats.safetensors.writer import SafetensorsWriter
from tensorql.formats.source import find, open_candidate
from tensorql.io.limits import blaming
from tensorql.io.local_file import reading
from tensorql.io.location import Location
from tensorql.io.region import Region
from tensorql.regression.sketch import BUCKETS, REPEATS, Sketch, sketch_of

_KEY = "tensorql.baseline"
_FORMAT = 1
_COMPLEX128 = dtype_named("complex128")


@dataclass(frozen=True)
class CompactBaseline:
    sketches: Mapping[str, Sketch]
    plain_values: Mapping[str, PlainValue]

    @staticmethod
    def of(snapshot: Snapshot) -> CompactBaseline:
        catalog = snapshot.catalog
        rows = catalog.default_order.tolist()
        if opaque := [catalog.name[row] for row in rows if not catalog.dtype(row).numeric]:
            raise TensorQLError(f"a compact baseline needs numbers, and these hold none: {some_of(opaque)}")
        with reading():
            sketches = {catalog.name[row]: sketch_of(snapshot.tensor(row)) for row in rows}
        return CompactBaseline(sketches, snapshot.plain_values)

    def outline(self) -> Snapshot:
        """Return the names, the types and the plain values, with a single zero in place of each tensor."""
        dtypes = [sketch.dtype for sketch in self.sketches.values()]
        zeros = [ArrayTensor(dtype, (), np.zeros((), dtype.storage)) for dtype in dtypes]
        return Snapshot.of(list(self.sketches), zeros).with_values(self.plain_values)


Baseline = Snapshot | CompactBaseline


class _RealPairs(Tensor):
    """This shows a complex128 tensor as float64 with a last axis of two, since safetensors lacks the type."""

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self.dtype = FLOAT64
        self.shape = (*source.shape, 2)

    def read(self, box: Box) -> Array:
        return self.source.read(box[:-1]).copy(order="C")[..., None].view(FLOAT64.storage)[..., box[-1]]


def write_baseline(baseline: Baseline, location: Location) -> None:
    """Write the file atomically. Its bytes depend on the values alone."""
    snapshot, notes = _encoded(baseline)
    text = json.dumps(notes, sort_keys=True, separators=(",", ":"))
    writer = SafetensorsWriter(replace(snapshot, plain_values={METADATA_PREFIX + _KEY: text}))
    with os_errors(f"write '{location}'"), closing(Executor()) as executor:
        location.filesystem.make(location.parent.path)
        if not location.remote:
            export(writer, os.path.realpath(location.path), executor)
            return
        with TemporaryDirectory() as folder:
            export(writer, draft := os.path.join(folder, "baseline"), executor)
            upload = location.filesystem.create(location.path, f"write '{location}'")
            with open(draft, "rb") as file, closing(upload):
                while piece := file.read(16 * MIB):
                    upload.write(piece)
                upload.finish()


def read_baseline(location: Location) -> Baseline:
    """A safetensors file that another program wrote is a full baseline. Only it has a `source_kind`."""
    with blaming(location), reading():
        candidate = find(location, SourceLedger())
        snapshot = open_candidate(candidate)
        metadata = read_header(Region.whole(candidate.content))[1] if is_safetensors(candidate.head) else {}
        if _KEY not in metadata:
            return snapshot
        try:
            return _decoded(snapshot, json.loads(metadata[_KEY]))
        except (ValueError, TypeError, KeyError):
            raise TensorQLError("its metadata is damaged, or from a later release of TensorQL") from None


def _encoded(baseline: Baseline) -> tuple[Snapshot, dict[str, Any]]:
    values = {
        name: [value.real, value.imag] if isinstance(value, complex) else value
        for name, value in baseline.plain_values.items()
    }
    notes: dict[str, Any] = {"format": _FORMAT, "values": values}
    if isinstance(baseline, Snapshot):
        catalog = baseline.catalog
        wide = [row for row in range(len(catalog)) if catalog.dtype(row) is _COMPLEX128]
        notes["complex128"] = sorted(catalog.name[wide].tolist())
        snapshot = baseline.with_tensors({row: _RealPairs(baseline.tensor(row)) for row in wide})
        return snapshot.take(snapshot.catalog.default_order), notes
    sketches = baseline.sketches
    notes["sketches"] = {
        name: {key: value for key, value in vars(sketch).items() if key != "projections"}
        | {"dtype": sketch.dtype.name}
        for name, sketch in sketches.items()
    }
    tensors = [ArrayTensor(FLOAT64, (REPEATS, BUCKETS), sketch.projections) for sketch in sketches.values()]
    return Snapshot.of(list(sketches), tensors), notes


def _decoded(snapshot: Snapshot, notes: dict[str, Any]) -> Baseline:
    if notes["format"] != _FORMAT:
        raise ValueError
    values = {
        name: complex(*value) if isinstance(value, list) else value for name, value in notes["values"].items()
    }
    rows = {snapshot.catalog.name[row]: row for row in snapshot.catalog.default_order.tolist()}
    if "sketches" not in notes:
        wide = {rows[name]: _as_complex(snapshot.tensor(rows[name])) for name in notes["complex128"]}
        return replace(snapshot.with_tensors(wide), plain_values={}, source_kind=None).with_values(values)
    if notes["sketches"].keys() != rows.keys():
        raise ValueError
    sketches = {}
    for name, row in rows.items():
        tensor = snapshot.tensor(row)
        facts = notes["sketches"][name]
        facts |= {"dtype": dtype_named(facts["dtype"]), "shape": tuple(facts["shape"])}
        projections = tensor.read_flat(0, tensor.numel).reshape(REPEATS, BUCKETS)
        sketches[name] = Sketch(**facts, projections=projections)
    return CompactBaseline(sketches, values)


def _as_complex(pairs: Tensor) -> Tensor:
    if not isinstance(pairs, ByteTensor) or pairs.dtype is not FLOAT64 or pairs.shape[-1:] != (2,):
        raise ValueError
    return replace(pairs, dtype=_COMPLEX128, shape=pairs.shape[:-1])
