"""A run of a sequence model is a series of forward passes, each on a batch of tokens."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import field, replace

import numpy as np

from tensorql.core.boxes import Shape, whole
from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.trace.graph import input_names

_CALL_NUMBER = re.compile(r"^([^:@]*)@\d+")
_OF_DECODER = "decoder_input_ids"


@dataclass(frozen=True, eq=False)
class Pass:
    """Each array has a row for each sequence of the batch, and a column for each token."""

    embeddings: Tensor
    ids: Array | None
    is_real: Array
    """`is_real` is false for padding."""
    positions: Array | None

    @property
    def shape(self) -> Shape:
        return self.is_real.shape


@dataclass(frozen=True)
class Passes:
    embedding: str
    """`embedding` names the step with which each pass starts."""
    passes: Sequence[Pass]
    calls: dict[tuple[int, str], tuple[int, str]] = field(default_factory=dict)
    """For a step and a module's call, `calls` gives its pass, and the name that it has within that."""

    @property
    def n_real(self) -> int:
        return sum(int(each.is_real.sum()) for each in self.passes)

    def place(self, name: str, step: int) -> tuple[int, str] | None:
        """Return a row's pass, and the name that it would have if that were the only one."""
        call, colon, rest = name.partition(":")
        found = self.calls.get((step, call))
        return found and (found[0], found[1] + colon + rest)

    def up_to(self, n_tokens: int) -> Passes:
        """Take all but the first tokens of each pass for padding."""
        cut = [
            replace(each, is_real=each.is_real & (np.arange(each.shape[1]) < n_tokens))
            for each in self.passes
        ]
        return replace(self, passes=cut)


def first_call(name: str) -> str:
    """Return the name that a step has in its module's first call."""
    return _CALL_NUMBER.sub(r"\1", name) if "@" in name else name


def embedding_rows(catalog: Catalog, may_be_input: bool) -> list[int]:
    """Return the first step that has a vector for each token, once for each pass."""
    if not catalog.ordered or any(len(catalog.values_of(key)) > 1 for key in ("run", "rank", "graph")):
        return []
    order = catalog.default_order
    is_float = catalog.by_dtype(lambda dtype: dtype.kind == "float") & (catalog.column("kind") != "grad")
    is_step = is_float & (may_be_input | (catalog.column("kind") != "input"))
    rows = [row for row in order[is_step[order]].tolist() if "mask" not in catalog.name[row]]
    if of_decoder := _from_decoder_ids(catalog, order[~is_float[order]].tolist()):
        rows = [row for row in rows if not of_decoder.isdisjoint(input_names(catalog, row))]
    # An engine may have all tokens on one axis, and its ids then have one axis too.
    n_axes = (
        2
        if any(_are_ids(name) and len(shape) == 1 for name, shape in zip(catalog.name, catalog.shape))
        else 3
    )
    first = next((row for row in rows if len(catalog.shape[row]) >= n_axes), None)
    if first is None or len(catalog.shape[first]) > 3:
        return []
    name = first_call(catalog.name[first])
    found = [row for row in rows if first_call(catalog.name[row]) == name]
    is_usable = all(catalog.numel[row] and len(catalog.shape[row]) in (2, 3) for row in found)
    return found if is_usable else []


def _are_ids(name: str) -> bool:
    return name.endswith(("input_ids", "tokens"))


def _from_decoder_ids(catalog: Catalog, integers: list[int]) -> set[str]:
    """Only the decoder of an encoder-decoder model runs token by token."""
    found = {name for name in catalog.name[integers].tolist() if name.endswith(_OF_DECODER)}
    for row in integers if found else ():
        if not found.isdisjoint(input_names(catalog, row)):
            found.add(catalog.name[row])
    return found


def passes_of(trace: Snapshot, embeddings: list[int]) -> Passes:
    catalog = trace.catalog
    calls = _calls(catalog, embeddings)
    steps = catalog.column("step").tolist()
    integers: list[list[int]] = [[] for _ in embeddings]
    is_small = np.array([len(shape) <= 2 for shape in catalog.shape]) & catalog.readable
    is_small &= catalog.by_dtype(lambda dtype: dtype.kind in ("int", "bool"))
    for row in catalog.default_order[is_small[catalog.default_order]].tolist():
        if found := calls.get((steps[row], catalog.name[row].partition(":")[0])):
            integers[found[0]].append(row)
    passes = [_pass(trace, row, rows) for row, rows in zip(embeddings, integers)]
    return Passes(first_call(catalog.name[embeddings[0]]), passes, calls)


def _calls(catalog: Catalog, embeddings: list[int]) -> dict[tuple[int, str], tuple[int, str]]:
    """A call belongs to the pass in which it returns. A step's inputs belong to its first pass."""
    steps = catalog.column("step").tolist()
    numbers = {row: number for number, row in enumerate(embeddings)}
    first_of_step = {steps[row]: numbers[row] for row in reversed(embeddings)}
    order = catalog.default_order
    current = 0
    of_call: dict[tuple[int, str], int] = {}
    for row in order[
        ~np.isin(catalog.column("kind")[order], ("grad", "param", "buffer", "constant"))
    ].tolist():
        current = numbers.get(row, current)
        if steps[row] in first_of_step:
            of_call[steps[row], catalog.name[row].partition(":")[0]] = max(current, first_of_step[steps[row]])
    counts: Counter[tuple[int, str]] = Counter()
    calls = {}
    for (step, call), number in of_call.items():
        path = call.partition("@")[0]
        earlier = counts[number, path]
        calls[step, call] = number, f"{path}@{earlier}" if earlier else path
        counts[number, path] += 1
    return calls


def _pass(trace: Snapshot, embedding: int, integers: list[int]) -> Pass:
    catalog = trace.catalog
    n_rows, n_tokens = (1, *catalog.shape[embedding][:-1])[-2:]
    looked_up = input_names(catalog, embedding)

    def matrices(rows: list[int]) -> Iterator[Array]:
        for tensor in map(trace.tensor, rows):
            yield np.atleast_2d(tensor.dtype.decode(tensor.read(whole(tensor.shape))))

    def named(ending: str) -> list[int]:
        return [row for row in integers if catalog.name[row].endswith(ending)]

    of_ids = [row for row in integers if catalog.name[row] in looked_up]
    of_ids += [row for row in integers if _are_ids(catalog.name[row])]
    ids = next((each for each in matrices(of_ids) if each.shape == (n_rows, n_tokens)), None)
    # A mask also covers the tokens that a cache holds. An encoder's mask is not the decoder's.
    masks = matrices(named("decoder_attention_mask" if named(_OF_DECODER) else "attention_mask"))
    masks = (each[:, -n_tokens:] != 0 for each in masks if len(each) == n_rows and each.shape[1] >= n_tokens)
    # The last positions of a pass are the nearest to where they are used.
    positions = matrices(named("position_ids")[::-1])
    fitting = (each for each in positions if each.shape in ((1, n_tokens), (n_rows, n_tokens)))
    return Pass(
        trace.tensor(embedding),
        ids,
        next(masks, np.ones((n_rows, n_tokens), bool)),
        next((np.broadcast_to(each, (n_rows, n_tokens)) for each in fitting), None),
    )
