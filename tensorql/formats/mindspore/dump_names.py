"""This parses the names of the files in a MindSpore dump, in each form that its releases have used."""

from __future__ import annotations

import re

from tensorql.core.boxes import Shape
from tensorql.core.records import dataclass

MAPPING_FILE = "mapping.csv"
CONSTANTS_FOLDER = "constants"
ORDER_FOLDER = "execution_order"
ORDER_HEADER = "NodeExecutionOrder-FullNameWithScope"
PARAMETER = "Parameter"
EXPORT_MARKER = ".tensorql-export"

# A node's name may hold dots, so the fields after it are what anchor the match.
_STAMPED = r"(?P<op>[^.]+)\.(?P<node>.+)\.[0-9]{1,20}\.[0-9]{1,20}\.(?P<time>[0-9]{0,20})"
_NPY = re.compile(
    _STAMPED
    + r"\.(?P<direction>input|output)\.(?P<slot>[0-9]{1,9})\.(?P<layout>[^.]*)(\.(?P<dtype>[^.]+))?(?i:\.npy)"
)
_ASCEND = re.compile(_STAMPED + r"(?<=[0-9]{10})")
_RAW = re.compile(
    r"(?P<node>.+)_(?P<direction>input|output)_(?P<slot>[0-9]{1,9})_shape(?P<shape>(_[0-9]{1,12}){0,32})_+"
    r"(kNumberType)?(?P<dtype>[A-Za-z]+[0-9]*)_(?P<layout>\w+)(?i:\.bin)"
)
TENSOR_NAME = re.compile(
    r"(?P<op>[^.]+)\.(?P<node>.+)\.(?P<direction>input|output)\.(?P<slot>0|[1-9][0-9]{0,8})"
    r"(@(?P<age>[1-9][0-9]{0,8}))?"
)
_MAX_LENGTH = 4096


@dataclass(frozen=True)
class DumpName:
    op: str
    node: str
    time: int
    direction: str | None = None
    """`direction` is None for an Ascend protobuf file, which holds all of a node's tensors."""
    slot: int | None = None
    layout: str = ""
    dtype: str | None = None
    raw_shape: Shape | None = None
    """`raw_shape` is the shape of a file that has no header."""

    @property
    def tensor(self) -> str:
        return f"{self.op}.{self.node}" + (f".{self.direction}.{self.slot}" if self.direction else "")


def parse(file_name: str) -> DumpName | None:
    if len(file_name) > _MAX_LENGTH:
        return None
    if match := _NPY.fullmatch(file_name):
        op, node, time, direction, slot, layout = match.group(
            "op", "node", "time", "direction", "slot", "layout"
        )
        return DumpName(op, node, int(time or 0), direction, int(slot), layout, match["dtype"])
    if match := _RAW.fullmatch(file_name):
        scope, _, node = match["node"].rpartition("--")
        op = node.partition("-op")[0] if scope or "-op" in node else PARAMETER
        shape = tuple(map(int, match["shape"].split("_")[1:]))
        direction, slot, layout, dtype = match.group("direction", "slot", "layout", "dtype")
        return DumpName(op, node, 0, direction, int(slot), layout, dtype, shape)
    if match := _ASCEND.fullmatch(file_name):
        return DumpName(match["op"], match["node"], int(match["time"]))
    return None


def spellings(full_name: str) -> set[str]:
    """Return what a file may call the node with this scope.

    Mangling cannot be undone, so matching goes forwards.
    """
    last = full_name.rpartition("/")[2]
    mangled = (re.sub(r"[/\\. ]", "_", name) for name in (full_name, last))
    return {full_name, last, full_name.replace("/", "--"), *mangled}


def order_file(graph: int) -> str:
    return f"ms_execution_order_graph_{graph}.csv"
