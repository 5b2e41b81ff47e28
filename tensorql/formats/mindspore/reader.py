"""This reads a MindSpore dump folder, ROOT/rank_R/NET/GRAPH/ITERATION, from any level of that."""

from __future__ import annotations

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import islice
from math import prod

from tensorql.core.catalog import NULL, natural_keys
from tensorql.core.dtypes import UNKNOWN, dtype_named
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats import npy
from tensorql.formats.mindspore import dump_names
from tensorql.formats.mindspore.dump_names import CONSTANTS_FOLDER, MAPPING_FILE, PARAMETER, DumpName
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.side_files import is_litter
from tensorql.io.limits import check_count
from tensorql.io.location import Location
from tensorql.io.region import Region

_NUMBER = "([0-9]{1,18})"
# The folders from the top down, and the coordinate that each one's number gives.
_LAYOUTS = (
    (
        (f"rank_{_NUMBER}", "rank"),
        ("[^.].*", None),
        (_NUMBER, "graph"),
        (f"{_NUMBER}|{CONSTANTS_FOLDER}", "step"),
    ),
    (("[^.].*", None), (f"device_{_NUMBER}", "rank"), (f"iteration_{_NUMBER}", "step")),
)
_STATISTICS_FILE = "statistic.csv"
_BOOKKEEPING = (MAPPING_FILE, dump_names.ORDER_FOLDER, dump_names.EXPORT_MARKER, ".dump_metadata", "graphs")
_SHORTENED = re.compile(r"[0-9]+\.npy")
_DEVICE_LAYOUT = re.compile(r"NC1|C1HW|NDC1|FRAC", re.IGNORECASE)
_PROBED_FOLDERS = 8
_REMOTE_READS = 32

Levels = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True)
class _Iteration:
    folder: Location
    rank: int | None = None
    graph: int | None = None
    step: int | None = None


@dataclass(frozen=True)
class _File:
    name: str
    parsed: DumpName
    location: Location
    within: _Iteration


def _iterations(candidate: Candidate, breadth: int | None = None) -> Iterator[_Iteration]:
    """Find the folders that may hold tensors. The candidate's own path can supply the upper levels."""
    if candidate.blob is not None:
        return
    parts = candidate.location.path.split("/")
    for levels in _LAYOUTS:
        for known in reversed(range(min(len(levels), len(parts)) + 1)):
            start: _Iteration | None = _Iteration(candidate.location)
            for level, name in zip(levels, parts[len(parts) - known :]):
                start = start and _entered(start, level, name)
            found = _descend(start, levels[known:], breadth) if start else iter(())
            if (first := next(found, None)) is not None:
                yield first
                yield from found
                return
    yield _Iteration(candidate.location)


def _entered(iteration: _Iteration, level: tuple[str, str | None], name: str) -> _Iteration | None:
    if (match := re.fullmatch(level[0], name)) is None:
        return None
    numbers = {level[1]: int(match[1])} if level[1] and match[1] else {}
    return replace(iteration, **numbers)  # type: ignore[arg-type]


def _descend(iteration: _Iteration, levels: Levels, breadth: int | None) -> Iterator[_Iteration]:
    if not levels:
        yield iteration
        return
    folders = [name for name, is_folder in iteration.folder.entries().items() if is_folder]
    entered = ((name, inner) for name in folders if (inner := _entered(iteration, levels[0], name)))
    for name, inner in islice(entered, breadth):
        yield from _descend(replace(inner, folder=iteration.folder.child(name)), levels[1:], breadth)


def probe(candidate: Candidate) -> bool:
    for iteration in _iterations(candidate, _PROBED_FOLDERS):
        names = iteration.folder.entries()
        if iteration.rank is not None and (MAPPING_FILE in names or _STATISTICS_FILE in names):
            return True
        parsed = filter(None, map(dump_names.parse, names))
        if any(one.direction or iteration.rank is not None for one in parsed):
            return True
    return False


def open_dump(candidate: Candidate) -> Snapshot:
    misnamed: list[str] = []
    iterations = list(_iterations(candidate))
    files = [file for iteration in iterations for file in _files(candidate, iteration, misnamed)]
    check_count(len(files))
    if not files:
        raise TensorQLError("the dump holds no tensors; a dump of statistics alone has no values to read")
    if not candidate.location.remote:
        tensors = [_tensor(candidate, file) for file in files]
    else:
        with ThreadPoolExecutor(_REMOTE_READS) as pool:
            tensors = list(pool.map(lambda file: _tensor(candidate, file), files))
    nodes, seq = _execution_order(candidate, files)
    snapshot = npy.snapshot_of_arrays([file.name for file in files], tensors).with_columns(
        **{key: [getattr(file.within, key) for file in files] for key in ("rank", "graph", "step")},
        op=[file.parsed.op for file in files],
        slot=[file.parsed.slot for file in files],
        kind=[_kind(file) for file in files],
        node=nodes,
        seq=seq,
    )
    if (rows := snapshot.catalog.collision()) is not None:
        first, second = (files[row].within.folder for row in rows)
        raise TensorQLError(
            f"'{files[rows[0]].name}' is in both '{first}' and '{second}'",
            hints=["name one network's folder"],
        )
    notes = {
        "left out, since their names are not those of a dump's tensors": misnamed,
        "dumped several times in one step; the newest has the plain name, and the one before it is": [
            file.name for file in files if file.name.endswith("@1")
        ],
        "in a device's layout, so padded and tiled": [
            file.name for file in files if _DEVICE_LAYOUT.match(file.parsed.layout)
        ],
    }
    return snapshot.with_unread(_passed_over(candidate, iterations, files)).warning(
        *(f"{note}: {some_of(sorted(set(names)))}" for note, names in notes.items() if names)
    )


def _passed_over(candidate: Candidate, iterations: list[_Iteration], files: list[_File]) -> dict[str, str]:
    """Return whatever else lies in the iterations' folders, or on the way to them."""
    root = candidate.location.path
    folders = {candidate.location.path: candidate.location}
    for folder in (iteration.folder for iteration in iterations):
        while folder.path not in folders:
            folders[folder.path] = folder
            folder = folder.parent
    used = {*folders, *(file.location.path for file in files)}
    return {
        f"{path}/{name}"[len(root) + 1 :]: "it is not a tensor of the dump"
        for path, folder in folders.items()
        for name in folder.entries()
        if f"{path}/{name}" not in used and name not in _BOOKKEEPING and not is_litter(name)
    }


def _lines(candidate: Candidate, location: Location) -> list[str]:
    text = Region.whole(candidate.file(location)).read(f"'{location}'").decode("utf-8-sig", "replace")
    return [line.removesuffix("\r") for line in text.split("\n") if line.strip()]


def _files(candidate: Candidate, iteration: _Iteration, misnamed: list[str]) -> Iterator[_File]:
    folder = iteration.folder
    names = [
        name for name, is_folder in folder.entries().items() if not is_folder and not name.startswith(".")
    ]
    rows = _lines(candidate, folder.child(MAPPING_FILE)) if MAPPING_FILE in names else []
    originals = dict(row.partition(",")[::2] for row in rows)
    repeats: dict[str, list[tuple[DumpName, str]]] = {}
    for name in names:
        if parsed := dump_names.parse(originals.get(name, name)):
            repeats.setdefault(parsed.tensor, []).append((parsed, name))
        elif _SHORTENED.fullmatch(name):  # Its real name is lost, but its values are not.
            repeats[name] = [(DumpName("Unknown", name.removesuffix(".npy"), 0, "output", 0), name)]
        elif name.lower().endswith(".npy"):
            misnamed.append(name)
    for versions in repeats.values():
        versions.sort(key=lambda version: (version[0].time, version[1]), reverse=True)
        for age, (parsed, name) in enumerate(versions):
            yield _File(parsed.tensor + (f"@{age}" if age else ""), parsed, folder.child(name), iteration)


def _tensor(candidate: Candidate, file: _File) -> Tensor:
    """Open one file. A broken one is only marked, since the rest of a dead job's dump is wanted most."""
    parsed = file.parsed
    if parsed.direction is None:
        what = "a hardware overflow record" if parsed.op == "Opdebug" else "an Ascend binary dump"
        return Undecodable(UNKNOWN, (), f"it is {what}, which is not supported; dump with file_format npy")
    data = Region.whole(candidate.file(file.location))
    if not data.size:
        return Undecodable(UNKNOWN, (), "its file is empty, as MindSpore leaves it for an unsupported type")
    head = data.head(256)
    try:
        if parsed.raw_shape is None:
            return npy.npy_tensor(data, head)
        dtype = dtype_named(parsed.dtype or "")
        shape = () if parsed.raw_shape == (0,) else parsed.raw_shape
        if prod(shape) * dtype.itemsize != data.size:
            raise TensorQLError(f"{data.size:,} bytes do not fit {dtype} {list(shape)}")
        return ByteTensor(dtype, shape, data.blob, 0)
    except TensorQLError as error:
        return Undecodable(UNKNOWN, (), f"its file cannot be read: {error.message}")


def _kind(file: _File) -> str | None:
    if file.within.folder.name == CONSTANTS_FOLDER:
        return "constant"
    return "param" if file.parsed.op == PARAMETER else file.parsed.direction


def _execution_order(candidate: Candidate, files: list[_File]) -> tuple[list[str], list[int] | None]:
    """Return each file's node, with its scope where that is known, and its position if any graph has an
    order.
    """

    @cache
    def order(graph_folder: Location, graph: int | None) -> dict[str, tuple[int, str]]:
        if graph is None:
            return {}
        location = graph_folder.parent.parent.child(
            f"{dump_names.ORDER_FOLDER}/{dump_names.order_file(graph)}"
        )
        if not location.is_file():
            return {}
        nodes = [line for line in _lines(candidate, location) if line != dump_names.ORDER_HEADER]
        listed = list(enumerate(nodes))[::-1]
        spelled = {name: (at, node) for at, node in listed for name in dump_names.spellings(node)}
        return spelled | {node: (at, node) for at, node in listed}

    orders = {within: order(within.folder.parent, within.graph) for within in {file.within for file in files}}
    places = [orders[file.within].get(file.parsed.node) for file in files]
    nodes = [place[1] if place else file.parsed.node for file, place in zip(files, places)]
    if not any(orders.values()):
        return nodes, None
    times = _times_where_unlisted(files, places)
    if not (times or any(places)):
        return nodes, None

    def turn(file: _File, place: tuple[int, str] | None) -> int:
        """Parameters come before the nodes that use them; nodes that are not listed come last."""
        if place:
            return place[0]
        return NULL if file.parsed.op == PARAMETER else len(files) + len(orders[file.within])

    keys = [
        (file.within.graph or 0, times.get((file.within.graph, file.parsed.node), 0), turn(file, place), name)
        for file, place, name in zip(files, places, natural_keys([file.name for file in files]))
    ]
    position = {key: at for at, key in enumerate(sorted(set(keys)))}
    return nodes, [position[key] for key in keys]


def _times_where_unlisted(
    files: list[_File], places: list[tuple[int, str] | None]
) -> dict[tuple[int | None, str], int]:
    """Return when each node was first dumped, in the graphs whose order file misses some.

    MindSpore can list a node under another number than it dumps it with, so a match proves nothing there.
    """
    nodes = [(file, place) for file, place in zip(files, places) if file.parsed.op != PARAMETER]
    graphs = {file.within.graph for file, place in nodes if place is None}
    graphs -= {file.within.graph for file, _ in nodes if not file.parsed.time}
    times: dict[tuple[int | None, str], int] = {}
    for file, _ in sorted(nodes, key=lambda pair: (pair[0].within.rank or 0, pair[0].parsed.time)):
        if file.within.graph in graphs:
            times.setdefault((file.within.graph, file.parsed.node), file.parsed.time)
    return times


FORMAT = Format(
    "mindspore",
    "a MindSpore dump folder, with step, rank and graph coordinates",
    probe,
    open_dump,
    cacheable=True,
)
