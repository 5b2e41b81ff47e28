"""This writes a MindSpore dump folder, with its execution order files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tensorql.core.boxes import Shape
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import DType
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.formats.export.writer import FormatWriter, Part
from tensorql.formats.mindspore import dump_names
from tensorql.formats.mindspore.dump_names import CONSTANTS_FOLDER, ORDER_FOLDER, PARAMETER, TENSOR_NAME
from tensorql.formats.npz.writer import NPY_CODES, npy_header
from tensorql.formats.safetensors.writer import is_unicode

_NETWORK = "Net"
_TIMESTAMP = 2_000_000_000_000_000  # Fixed, so that an export can be repeated to the byte.
_MAX_FILE_NAME = 255


class MindSporeWriter(FormatWriter):
    name = "mindspore"
    marker = dump_names.EXPORT_MARKER
    kept_columns = ("step", "rank", "graph", "seq", "op", "node", "slot", "kind")

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        names = self.catalog.name.tolist()
        odd = [name for name in names if not name or "\n" in name or not is_unicode(name) or len(name) > 4000]
        self.refuse_names(odd, "is empty, very long or not one line of text")
        self._names = list(map(self._dump_name, names, self.catalog.column("kind")))
        if renamed := [new for old, new in zip(names, self._names) if old != new]:
            listed = some_of(list(dict.fromkeys(renamed)))
            self.warnings.append(f"a dump's names are OP.NODE.DIRECTION.SLOT, so these are new: {listed}")
        self._places = [self._place(row) for row in range(len(names))]
        seen = set()
        for key in zip(self._names, self._places):
            if key in seen:
                raise TensorQLError(f"two tensors would both be '{key[0]}' in the dump")
            seen.add(key)

    @staticmethod
    def holds(dtype: DType, shape: Shape) -> bool:
        return dtype in NPY_CODES and dtype.numeric

    def parts(self) -> Iterator[Part]:
        texts: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for row, (rank, graph, step) in enumerate(self._places):
            match = TENSOR_NAME.fullmatch(self._names[row])
            assert match is not None
            op, node, direction, slot, age = match.group("op", "node", "direction", "slot", "age")
            original = "" if self.dtypes[row] is self.catalog.dtype(row) else f".{self.catalog.dtype(row)}"
            file = (
                f"{op}.{node}.0.0.{_TIMESTAMP - int(age or 0)}.{direction}.{slot}.DefaultFormat{original}.npy"
            )
            folder = f"rank_{rank}/{_NETWORK}/{graph}/{step}"
            if len(file.encode()) > _MAX_FILE_NAME or any(character in file for character in "/\\\0:"):
                texts[f"{folder}/{dump_names.MAPPING_FILE}"][f"{row}.npy,{file}"] = None
                file = f"{row}.npy"
            header = npy_header(self.dtypes[row], self.catalog.shape[row])
            yield Part(f"{folder}/{file}", 0, header)
            yield from self.values(row, f"{folder}/{file}", len(header))
            if step != CONSTANTS_FOLDER:
                texts[f"rank_{rank}/{ORDER_FOLDER}/ms_global_execution_order_graph_{graph}.csv"][step] = None
        for file, lines in (texts | self._execution_orders()).items():
            yield Part(file, 0, "".join(f"{line}\n" for line in lines).encode())

    def closing_parts(self, checksums: list[tuple[int, int]]) -> Iterator[Part]:
        yield Part(str(self.marker), 0, b"Written by TensorQL, which may replace this folder.\n")

    def _execution_orders(self) -> dict[str, dict[str, None]]:
        orders: dict[str, dict[str, None]] = {}
        if not self.catalog.ordered:
            return orders
        scopes = self.catalog.column("node")
        for row in self.catalog.seq.argsort(kind="stable"):
            (rank, graph, _) = self._places[row]
            match = TENSOR_NAME.fullmatch(self._names[row])
            assert match is not None
            if match["op"] == PARAMETER and self._names[row] == self.catalog.name[row]:
                continue  # A dump's own parameters are not nodes that run.
            file = f"rank_{rank}/{ORDER_FOLDER}/{dump_names.order_file(graph)}"
            known = scopes[row] and match["node"] in dump_names.spellings(scopes[row])
            node = scopes[row] if known else match["node"]
            orders.setdefault(file, {dump_names.ORDER_HEADER: None})[node] = None
        return orders

    def _place(self, row: int) -> tuple[int, int, str]:
        known = {key: int(self.catalog.optional[key][row]) for key in self.catalog.coordinates}
        rank, graph, step = (known.get(key, NULL) for key in ("rank", "graph", "step"))
        kinds = self.catalog.optional.get("kind")
        constant = step == NULL and kinds is not None and kinds[row] == "constant"
        return max(rank, 0), max(graph, 0), CONSTANTS_FOLDER if constant else str(max(step, 0))

    @staticmethod
    def _dump_name(name: str, kind: str | None) -> str:
        if TENSOR_NAME.fullmatch(name):
            return name
        op = "Tensor" if kind in ("input", "output", "grad") else PARAMETER
        return f"{op}.{name}.{'input' if kind == 'input' else 'output'}.0"
