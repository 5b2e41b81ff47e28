"""The results of the two sides are paired by name or by position, and never by their values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import field

from tensorql.capture.names import is_output
from tensorql.capture.recorder import warn
from tensorql.core.errors import some_of
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.runtimes.results import ARGUMENT, Leaf


@dataclass
class ResultPairs:
    port_names: dict[str, str] = field(default_factory=dict)
    """`port_names` gives the port's name for each tensor that the reference returns or changes."""
    optional: set[str] = field(default_factory=set)
    """`optional` names those that lie in a cache or another object, whose layout may rightly differ."""
    faults: dict[str, tuple[str, str]] = field(default_factory=dict)
    """`faults` gives a status and a reason for each result that is wrong whatever any tensor holds."""
    unpaired: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    gradients: set[str] = field(default_factory=set)
    """`gradients` names those of the reference's parameters and arguments, with or without a pair."""
    doubt: str | None = None

    def is_required(self, name: str) -> bool:
        return name in self.port_names and name not in self.optional


def recorded_results(trace: Snapshot) -> list[Leaf]:
    """Return what a recorded run returned. A trace that does not say ends with it."""
    names: list[str] = trace.catalog.name[trace.catalog.default_order].tolist()
    outputs = list(dict.fromkeys(filter(is_output, names))) or names[-1:]
    return [Leaf(name, tuple(name.split(":")[1:]), False) for name in outputs]


def pair_results(
    ours: Sequence[Leaf],
    theirs: Sequence[Leaf],
    is_excluded: Callable[[str], bool],
    compares_arguments: bool,
    needs_every_result: bool,
) -> ResultPairs:
    """`compares_arguments` is false if either side, such as an ONNX model, cannot change its arguments."""
    pairs = ResultPairs()
    partners = _partners(ours, theirs)
    taken = {partner.name for partner in partners.values()}
    one_sided = []
    for leaf in ours:
        partner = partners.get(leaf.name)
        is_argument = _is_argument(leaf)
        if is_excluded(leaf.name):
            pairs.unpaired[0].add(leaf.name)
            pairs.unpaired[1].update([partner.name] if partner else [])
        elif partner is None:
            pairs.unpaired[0].add(leaf.name)
            is_spare = not (needs_every_result or is_argument or leaf is ours[0])
            if leaf.is_optional or is_spare or (is_argument and not compares_arguments):
                one_sided.append(leaf.name)
            else:
                lack = "leaves it as it was" if is_argument else "does not return it"
                pairs.faults[leaf.name] = "missing", f"the port {lack}"
        elif leaf.text != partner.text:
            found = f"the port gives {partner.text or 'a tensor'}, not {leaf.text or 'a tensor'}"
            pairs.faults[leaf.name] = "differs", found
        elif leaf.text is None:
            pairs.port_names[leaf.name] = partner.name
            if leaf.is_optional:
                pairs.optional.add(leaf.name)
    extras = []
    for leaf in (leaf for leaf in theirs if leaf.name not in taken):
        pairs.unpaired[1].add(leaf.name)
        if _is_argument(leaf) and compares_arguments and not leaf.is_optional and not is_excluded(leaf.name):
            pairs.faults[leaf.name] = "extra", "the port changes it, and the reference does not"
        elif not is_excluded(leaf.name):
            extras.append(leaf.name)
    for side, names in (("reference", one_sided), ("port", extras)):
        if names:
            warn(f"not compared, since only the {side} gives them: {some_of(names)}")
    return pairs


def pair_gradients(
    pairs: ResultPairs,
    runs: Sequence[Sequence[Leaf]],
    parameters: Sequence[Collection[str]],
    is_excluded: Callable[[str], bool],
) -> None:
    """`parameters` names all those of each side. One that has no gradient is frozen."""
    ours, theirs = ({_key(leaf): leaf for leaf in leaves if leaf.is_gradient} for leaves in runs)
    one_sided: tuple[list[str], list[str]] = [], []
    for key, leaf in (theirs | ours).items():
        pairs.gradients.add(leaf.name)
        is_ours = key in ours
        if is_excluded(leaf.name):
            continue
        if is_ours and key in theirs:
            pairs.port_names[leaf.name] = theirs[key].name
        elif leaf.keys[0] not in parameters[is_ours]:
            one_sided[not is_ours].append(leaf.name)
        elif is_ours:
            pairs.faults[leaf.name] = "missing", "it is frozen in the port, and not in the reference"
        else:
            pairs.faults[leaf.name] = "extra", "it is frozen in the reference, and not in the port"
    if one_sided[0]:
        pairs.doubt = (
            f"the port has no counterpart of {some_of(one_sided[0])}; exclude= leaves such gradients out"
        )
    if one_sided[1]:
        warn(f"not compared, since only the port gives them: {some_of(one_sided[1])}")


def _is_argument(leaf: Leaf) -> bool:
    return leaf.name.startswith(f"{ARGUMENT}:")


def _key(leaf: Leaf) -> tuple[bool, tuple[str, ...]]:
    """A bare result and the first of a tuple are the same, whatever the runtime calls them."""
    keys = () if leaf.keys == (0,) and not _is_argument(leaf) else leaf.keys
    return _is_argument(leaf), tuple(map(str, keys))


def _partners(ours: Sequence[Leaf], theirs: Sequence[Leaf]) -> dict[str, Leaf]:
    by_key = {_key(leaf): leaf for leaf in theirs}
    partners = {leaf.name: by_key[_key(leaf)] for leaf in ours if _key(leaf) in by_key}
    taken = {partner.name for partner in partners.values()}
    returned = [
        [leaf for leaf in side if not leaf.is_optional and not _is_argument(leaf)] for side in (ours, theirs)
    ]
    for leaf, other in zip(*returned):
        if leaf.name not in partners and other.name not in taken:
            partners[leaf.name] = other
    return partners
