"""The weights of two sides are paired: by name, or else as `why` would pair them, whatever their layouts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from tensorql.core.catalog import objects
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.diagnose.fix.align import compared
from tensorql.diagnose.match.links import Link
from tensorql.diagnose.pipeline import Context, Explanation, explain, pair_up
from tensorql.diagnose.repairs import MOVES_VALUES, Repair, composed
from tensorql.execution.scan.scanner import Scanner
from tensorql.planner.options import Options
from tensorql.targets.conversion import ARCHITECTURE_KEY, conversion_of
from tensorql.targets.roles import roles_of
from tensorql.trace.precision import Precision, precision_of, precision_of_scheme
from tensorql.views.operations.permute import transposed

_TELLING_COLUMNS = 32


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    tensor: Tensor
    scheme: Precision | None
    is_parameter: bool

    @property
    def precision(self) -> Precision:
        return self.scheme or precision_of(self.tensor.dtype)


@dataclass(frozen=True)
class WeightPair:
    ours: Weight
    sources: tuple[Weight, ...]
    """`sources` are the port's own weights. There are several if the reference has them as one."""
    of_port: Tensor
    """`of_port` has their values in the reference's layout."""
    is_named: bool = True
    """`is_named` says that their names, or the rules of a format, demand that they be the same."""
    is_exception: bool = False
    """`is_exception` says that `why` takes the port's for a bug."""
    is_exact: bool = True
    """`is_exact` is false if `of_port` comes from arithmetic that undoes a convention, and so has rounded."""
    convention: tuple[str, ...] = ()
    """`convention` has the causes of what was undone to get `of_port`, where no rule demands that."""
    found_in: str | None = None
    """`found_in` names another weight of the port, which holds the reference's values."""

    @property
    def theirs(self) -> Weight:
        return max(self.sources, key=lambda weight: weight.precision)

    @property
    def module(self) -> str:
        return self.ours.name.rpartition(".")[0]

    @property
    def has_one_layout(self) -> bool:
        return self.of_port is self.theirs.tensor

    @cached_property
    def row_order(self) -> tuple[int, ...]:
        """Return the port's place for each row of a matrix, if it has them in another order."""
        shape = self.theirs.tensor.shape
        if self.has_one_layout or len(shape) != 2 or self.of_port.shape != shape:
            return ()
        box = slice(0, shape[0]), slice(0, min(shape[1], _TELLING_COLUMNS))
        ours, theirs = (each.dtype.decode(each.read(box)) for each in (self.of_port, self.theirs.tensor))
        our_ranking, their_ranking = (np.lexsort(rows.T) for rows in (ours, theirs))
        if np.array_equal(ours, theirs) or not np.array_equal(ours[our_ranking], theirs[their_ranking]):
            return ()
        return tuple(their_ranking[np.argsort(our_ranking)].tolist())


@dataclass
class WeightPairs:
    pairs: list[WeightPair]
    only_ours: list[Weight]
    only_theirs: list[Weight]


def pair_weights(reference: Snapshot, port: Snapshot, scanner: Scanner, is_engine: bool) -> WeightPairs:
    """An engine's steps are known by their weights, so it needs every pair that can be found."""
    ours = _weights_of(reference)
    theirs = _weights_of(port)
    shared = [
        name for name in ours if name in theirs and ours[name].tensor.shape == theirs[name].tensor.shape
    ]
    pairs = {name: WeightPair(ours[name], (theirs[name],), theirs[name].tensor) for name in shared}
    left = [{name: side[name] for name in side if is_engine or name not in pairs} for side in (ours, theirs)]
    # Where both sides have one precision there is nothing to lend, and a wrong weight shows in its step.
    precisions = [{weight.precision for weight in side.values()} for side in left]
    if all(left) and (is_engine or precisions[0] != precisions[1]):
        aliases = {name: name for name in theirs} | _aliases(reference, port)
        explanation = _explained(_only(reference, left[0]), _renamed(_only(port, left[1]), aliases), scanner)
        for found in _pairs_of(explanation, ours, {aliases[name]: theirs[name] for name in theirs}):
            named = pairs.get(found.ours.name)
            pairs[found.ours.name] = replace(named, is_exception=found.is_exception) if named else found
    taken = {source.name for each in pairs.values() for source in each.sources}
    only_ours = [ours[name] for name in ours if name not in pairs]
    return WeightPairs(
        list(pairs.values()), only_ours, [theirs[name] for name in theirs if name not in taken]
    )


def _weights_of(snapshot: Snapshot) -> dict[str, Weight]:
    catalog = snapshot.catalog
    storages = catalog.column("storage")
    kinds = catalog.column("kind")
    weights = {}
    for row in np.flatnonzero(catalog.readable & (catalog.numel > 0)).tolist():
        if catalog.dtype(row).inexact:
            scheme = precision_of_scheme(storages[row]) if storages[row] else None
            name = catalog.name[row]
            weights[name] = Weight(name, snapshot.tensor(row), scheme, kinds[row] != "buffer")
    return weights


def _aliases(reference: Snapshot, port: Snapshot) -> dict[str, str]:
    """Without rules for its architecture, GGUF's map of names still tells apart weights that are alike."""
    architecture = port.plain_values.get(ARCHITECTURE_KEY)
    if architecture is None or conversion_of(reference, port):
        return {}
    sizes = [dict(zip(side.catalog.name.tolist(), side.catalog.numel.tolist())) for side in (reference, port)]
    roles = roles_of(str(architecture), sizes[0])
    return {role.name: name for name, role in roles.items() if sizes[0][name] == sizes[1].get(role.name)}


def _renamed(snapshot: Snapshot, aliases: Mapping[str, str]) -> Snapshot:
    names = objects([aliases[name] for name in snapshot.catalog.name])
    return replace(snapshot, catalog=replace(snapshot.catalog, name=names))


def _only(snapshot: Snapshot, weights: Mapping[str, Weight]) -> Snapshot:
    """Most buffers are tables that each side works out for itself."""
    names = snapshot.catalog.name.tolist()
    return snapshot.take(np.flatnonzero([name in weights and weights[name].is_parameter for name in names]))


def _explained(reference: Snapshot, port: Snapshot, scanner: Scanner) -> Explanation:
    return explain(pair_up(*compared(reference, port, scanner, Options(), with_rows=True), Context()))


def _conventions(link: Link) -> list[Repair]:
    """Rounding the port's values as the reference's are would lend other values than the port has."""
    return [repair for repair in link.repairs if repair.cause != "rounded"]


def _is_reordered(link: Link | None) -> bool:
    return bool(link and not link.error and all(each.cause in MOVES_VALUES for each in _conventions(link)))


def _pairs_of(
    explanation: Explanation, ours: Mapping[str, Weight], theirs: Mapping[str, Weight]
) -> Iterator[WeightPair]:
    """Each weight is laid out as its convention has it, so that one which breaks that is not mended."""
    pairing = explanation.pairing
    verifier = pairing.verifier
    required = pairing.required
    found: dict[str, WeightPair] = {}
    for row, link in {**pairing.links, **pairing.usual}.items():
        name = verifier.name("ref", row)
        partner = verifier.name("act", link.act)
        making = pairing.structure.made.get(partner)
        sources = tuple(theirs[each] for each in (making.sources if making else [partner]) if each in theirs)
        if name not in ours or not sources or name in pairing.structure.folded:
            continue
        repairs = _conventions(link)
        tensor = composed(*repairs).applied(verifier.tensor("act", link.act))
        tensor = tensor if repairs or making else sources[0].tensor
        if tensor.shape == ours[name].tensor.shape:
            is_exact = all(repair.cause in MOVES_VALUES for repair in repairs)
            # Where no rule is known, only the steps can tell whether another order of the values is a bug.
            is_reordered = row not in required and _is_reordered(pairing.links.get(row))
            is_exception = row in explanation.judgement.exceptions and not is_reordered
            own = pairing.links.get(row)
            holder = theirs.get(verifier.name("act", own.act)) if own and not own.error else None
            found_in = holder.name if holder and holder not in sources else None
            convention = () if row in required else tuple(repair.cause for repair in repairs)
            facts = row in required, is_exception, is_exact, convention, found_in
            found[name] = WeightPair(ours[name], sources, tensor, *facts)
    yield from found.values()
    for tie in pairing.missing_copies:
        if (original := found.get(tie.original.name)) and tie.copy.name in ours:
            tensor = transposed(original.of_port) if tie.is_transposed else original.of_port
            yield replace(original, ours=ours[tie.copy.name], of_port=tensor)
