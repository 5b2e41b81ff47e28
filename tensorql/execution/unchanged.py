"""Find by their digests the tensors that an ingest need not write again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from tensorql.aggregations.digest import Digest
from tensorql.core.boxes import BLOCK
from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.execution.cache import StateCache
from tensorql.execution.scan.scanner import Scanner
from tensorql.planner.comparison import Comparison
from tensorql.relational.join import Join
from tensorql.store.feed import rows_by_dtype
from tensorql.store.sharing import LinkedChunks, Sharing
from tensorql.views.operations.reshape import reshaped
from tensorql.views.operations.slice import sliced

Keys = dict[int, Hashable]
"""Keys give some rows a value that is equal where their tensors are."""


def find_sharing(snapshot: Snapshot, older: Iterable[Snapshot], scanner: Scanner) -> Sharing:
    """Tensors are told apart by size, then by their first block, and only then read whole."""
    # What a source held earlier says nothing of what it holds.
    scanner = replace(scanner, cache=StateCache())
    catalog = snapshot.catalog
    sizes = _sizes(snapshot)
    rivals = {other: _sizes(other) for other in older}
    n_named = Counter(catalog.name.tolist() if catalog.coordinates else ())
    older_sizes = {size for theirs in rivals.values() for size in theirs.values()}
    rows = [row for row, size in sizes.items() if size in older_sizes or n_named[catalog.name[row]] > 1]
    heads = _digests(_first_blocks(snapshot), sizes, rows, scanner)
    own_sizes = set(sizes.values())
    donor = None
    in_donor = set[int]()
    for other, theirs in rivals.items():
        alike = [row for row, size in theirs.items() if size in own_sizes]
        held = set(_digests_if_sound(_first_blocks(other), theirs, alike, scanner).values())
        matching = {row for row, key in heads.items() if key in held}
        if catalog.nbytes[list(matching)].sum() > catalog.nbytes[list(in_donor)].sum():
            donor = other
            in_donor = matching
    n_alike = Counter(heads.values())
    suspects = [row for row, key in heads.items() if n_alike[key] > 1 or row in in_donor]
    digests = {row: heads[row] for row in suspects}
    digests |= _digests(snapshot, sizes, [row for row in suspects if catalog.numel[row] > BLOCK], scanner)
    firsts: dict[Hashable, int] = {}
    repeats = {}
    for row, key in digests.items():
        if key in firsts:
            repeats[row] = firsts[key]
        else:
            firsts[key] = row
    links = _links(snapshot, firsts, list(repeats), donor, scanner) if donor else {}
    return Sharing(repeats, links)


def _links(
    snapshot: Snapshot, row_of: dict[Hashable, int], repeats: list[int], donor: Snapshot, scanner: Scanner
) -> dict[DType, LinkedChunks]:
    sizes = _sizes(donor)
    links = {}
    recorded = _digests_if_sound(donor, sizes, list(sizes), scanner)
    partner = {row_of[key]: theirs for theirs, key in recorded.items() if key in row_of}
    for dtype, rows in rows_by_dtype(snapshot).items():
        to_store = rows[~np.isin(rows, repeats)]
        held = to_store[np.isin(to_store, list(partner))]
        if not len(held):
            continue
        theirs = np.array([partner[row] for row in held.tolist()])
        link = LinkedChunks.worth_making(donor, held, theirs, int(snapshot.catalog.numel[to_store].sum()))
        # Reading the older values checks them, so that damage is never inherited.
        reader = replace(scanner, shortcuts=False)
        if link and _digests_if_sound(donor, sizes, link.older_rows.tolist(), reader):
            links[dtype] = link
    return links


def _sizes(snapshot: Snapshot) -> Keys:
    catalog = snapshot.catalog
    rows = np.flatnonzero(catalog.readable & (catalog.numel > 0))
    return dict(zip(rows.tolist(), zip(catalog.dtype_code[rows].tolist(), catalog.numel[rows].tolist())))


def _digests(snapshot: Snapshot, sizes: Keys, rows: list[int], scanner: Scanner) -> Keys:
    if not rows:
        return {}
    every = np.arange(len(snapshot.catalog))
    digest = Digest("ref")
    join = Join(snapshot, snapshot, every, every, {}, every, "alone")
    wanted: Array = np.array(sorted(rows))
    state = scanner.aggregate(Comparison.of_catalog(join, None, []).only(wanted), [digest]).source(digest)
    return {row: (sizes[row], words.tobytes()) for row, words in zip(wanted[state.ids].tolist(), state.data)}


def _digests_if_sound(stored: Snapshot, sizes: Keys, rows: list[int], scanner: Scanner) -> Keys:
    """An older snapshot that is damaged, or has just been dropped, shares nothing."""
    try:
        return _digests(stored, sizes, rows, scanner)
    except TensorQLError:
        return {}


def _first_blocks(snapshot: Snapshot) -> Snapshot:
    catalog = snapshot.catalog

    def first_block(row: int) -> Tensor:
        tensor = snapshot.tensor(row)
        return sliced(reshaped(tensor, (tensor.numel,)), (slice(BLOCK),))

    rows = range(len(catalog))
    shapes = [(size,) for size in catalog.numel.clip(max=BLOCK).tolist()]
    cut = Catalog.build(list(map(str, rows)), list(map(catalog.dtype, rows)), shapes)
    return Snapshot(cut, first_block, snapshot.extents)
