"""These are the two JSON records of MindSpore's offline debugger."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorql.core.catalog import NULL
from tensorql.core.errors import TensorQLError
from tensorql.formats.mindspore.dump_names import TENSOR_NAME
from tensorql.lazy import LazyTensor
from tensorql.planner.watchpoints import CONDITIONS
from tensorql.result import Result

__all__ = ["tensor_record", "watchpoint_records"]

# DbgDataType in the debugger's tensor_data.h. It has no code for other types, which get 0, "undefined".
_TYPE_NAMES = "undefined bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DEBUGGER_DTYPES = {name: code for code, name in enumerate(_TYPE_NAMES.split())}
_KEY = ("name", "step", "rank", "graph", "slot", "watchpoint_id", "error_code")


def watchpoint_records(result: Result) -> list[dict[str, Any]]:
    """Return one record for each tensor and watchpoint in the rows of a `watch`.

    It lists every parameter of the condition. One that was not given is `disabled`, and `actual_value` is
    None for one that did not hit.
    """
    is_watch = isinstance(result, Result) and result.statement == "watch"
    if not is_watch or not {*_KEY, "parameter", "actual_value"} <= set(result.columns):
        raise TensorQLError("watchpoint_records takes the result of a 'watch' with all of its columns")
    hits: dict[tuple[Any, ...], dict[str, float]] = {}
    for row in result.rows:
        if row["actual_value"] is None and not row["error_code"]:
            continue  # Whether it hit is unknown, and by the debugger's own rule it did not.
        hits.setdefault(tuple(row[key] for key in _KEY), {})[row["parameter"]] = row["actual_value"]
    summary = result.summary
    points = {point["id"]: point for point in summary["watchpoints"]}
    pinned = summary["pinned"]
    return [
        {
            "name": _node_name(name, summary["nodes"].get(name)),
            "slot": _slot(name, slot),
            "condition": points[number]["condition_id"],
            "watchpoint_id": number,
            "parameter": _parameters(points[number], actual_values),
            "error_code": error_code,
            "rank_id": pinned.get("rank", rank or 0),
            "root_graph_id": pinned.get("graph", graph or 0),
        }
        for (name, _, rank, graph, slot, number, error_code), actual_values in hits.items()
    ]


def tensor_record(tensor: LazyTensor) -> dict[str, Any]:
    """Return the record of a tensor such as `db["run[step=3]"][name]`. It holds every byte, as a list."""
    if not isinstance(tensor, LazyTensor):
        raise TensorQLError('tensor_record takes a lazy tensor, such as db["run[step=3]"]["NAME"]')
    catalog = tensor._catalog
    data = np.asarray(tensor).tobytes()
    numbers = {key: int(catalog.column(key)[0]) for key in ("step", "rank", "graph", "slot")}
    known: dict[str, Any] = {
        **catalog.pinned,
        **{key: number for key, number in numbers.items() if number != NULL},
    }
    match = TENSOR_NAME.fullmatch(tensor.name)
    direction = match["direction"] if match else catalog.column("kind")[0]
    return {
        "tensor_info": {
            "node_name": _node_name(tensor.name, catalog.column("node")[0]),
            "slot": _slot(tensor.name, known.get("slot")),
            "iteration": known.get("step", 0),
            "rank_id": known.get("rank", 0),
            "root_graph_id": known.get("graph", 0),
            "is_output": direction != "input",
        },
        "tensor_data": {
            "data": list(data),
            "size_in_bytes": len(data),
            "debugger_dtype": _DEBUGGER_DTYPES.get(catalog.dtype(0).name, 0),
            "shape": list(tensor.shape),
        },
    }


def _node_name(name: str, node: str | None) -> str:
    match = TENSOR_NAME.fullmatch(name)
    return (node or match["node"]) if match else name


def _slot(name: str, slot: int | None) -> int:
    match = TENSOR_NAME.fullmatch(name)
    return int(match["slot"]) if match else slot or 0


def _parameters(point: Mapping[str, Any], actual_values: Mapping[str, float]) -> list[dict[str, Any]]:
    given = point["parameters"]
    return [
        {
            f"parameter{number}": {
                "name": name,
                "disabled": name not in given,
                "value": given.get(name, 0.0),
                "hit": name in actual_values,
                "actual_value": actual_values.get(name),
            }
        }
        for number, name in enumerate(CONDITIONS[point["condition"]].parameters)
    ]
