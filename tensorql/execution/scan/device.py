"""Live torch tensors are reduced where they are, so that only a few numbers reach the host."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.on_device import DEVICE_FORMS, Piece
from tensorql.core.boxes import SLAB, Box, flat_range, tile_shape, tiles
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.task import check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.execution.scan.blocks import BlockScan
from tensorql.execution.scan.task import NUMPY_SCRATCH, ScanResult, ScanSpec, ScanTask, merge_results
from tensorql.execution.scan.tiles import plane_of
from tensorql.formats.live_torch import reducible_in_torch
from tensorql.io.block_reader import BlockReader

_PIECES_IN_A_TASK = 64


@dataclass(frozen=True)
class DeviceSpan:
    tensors: tuple[Tensor, ...]
    id: int
    box: Box

    @property
    def positions(self) -> tuple[int, int]:
        found = flat_range(self.box, self.tensors[0].shape)
        assert found is not None
        return found

    def on_host(self, spec: ScanSpec) -> BlockScan:
        readers = {side: BlockReader.behind([tensor]) for side, tensor in zip(spec.sides, self.tensors)}
        numbers = (self.id, *self.positions, plane_of(self.tensors[0].shape))
        return BlockScan(spec, readers, *(np.array([each]) for each in numbers))


def has_device_forms(spec: ScanSpec) -> bool:
    return spec.kernel != "numpy" and all(type(call.aggregation) in DEVICE_FORMS for call in spec.calls)


def are_on_device(tensors: Sequence[Tensor], spec: ScanSpec) -> bool:
    """On the CPU the kernels are faster, so only `set kernel = torch` leaves those tensors to torch."""
    sources = [reducible_in_torch(tensor) for tensor in tensors]
    if any(source is None for source in sources) or tensors[0].shape != tensors[-1].shape:
        return False
    return spec.kernel == "torch" or not any(source.is_cpu for source in sources)


def device_scans(rows: Sequence[tuple[tuple[Tensor, ...], int]], spec: ScanSpec) -> Iterator[DeviceScan]:
    """Each row is the tensors of its sides, and its id."""
    spans = [
        DeviceSpan(tensors, row_id, box)
        for tensors, row_id in rows
        for box in tiles(tensors[0].shape, tile_shape(tensors[0].shape, SLAB))
    ]
    for start in range(0, len(spans), _PIECES_IN_A_TASK):
        yield DeviceScan(spec, spans[start : start + _PIECES_IN_A_TASK])


@dataclass(eq=False)
class DeviceScan(ScanTask):
    spec: ScanSpec
    spans: Sequence[DeviceSpan]

    def __post_init__(self) -> None:
        widths = (sum(tensor.dtype.itemsize for tensor in span.tensors) for span in self.spans)
        lengths = (stop - start for start, stop in (span.positions for span in self.spans))
        self.nbytes = sum(width * length for width, length in zip(widths, lengths))
        self.memory = NUMPY_SCRATCH + 6 * SLAB * max(span.tensors[0].dtype.itemsize for span in self.spans)

    def bytes_to_read(self) -> int:
        return self.nbytes

    def run(self) -> ScanResult:
        # The device gets all its work before the first answer is waited for.
        records = [self.record_of(span) for span in self.spans]
        results = [self._result(span, np.array(record.tolist())) for span, record in zip(self.spans, records)]
        return merge_results(self.spec, *results)

    def record_of(self, span: DeviceSpan) -> Any:
        """Return the fields of every call on the device, after a flag that says whether they hold."""
        check_cancelled()
        torch = sys.modules["torch"]
        sources = [reducible_in_torch(tensor)[span.box] for tensor in span.tensors]
        values = [source.to(sources[0].device).double().reshape(-1) for source in sources]
        sides = self.spec.sides
        dtypes = [tensor.dtype for tensor in span.tensors]
        piece = Piece(dict(zip(sides, values)), dict(zip(sides, dtypes)), span.positions[0])
        numbers = [piece.is_ordinary()]
        zero = values[0].new_zeros(())
        for call in self.spec.calls:
            fields = DEVICE_FORMS[type(call.aggregation)](call.aggregation, piece)
            numbers += [fields.get(name, zero) for name in call.aggregation.FIELDS]
        return torch.stack([number.double() for number in numbers])

    def _result(self, span: DeviceSpan, record: Array) -> ScanResult:
        on_host = span.on_host(self.spec)
        if not record[0]:
            return on_host.run()
        ends = np.cumsum([len(call.aggregation.FIELDS) for call in self.spec.calls])
        states = [AggregateState(on_host.ids, data[None]) for data in np.split(record[1:], ends[:-1])]
        return ScanResult(states, on_host.nbytes)
