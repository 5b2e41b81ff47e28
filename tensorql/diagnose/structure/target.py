"""Between a Hugging Face model and a GGUF file, the format's rules say what each tensor must be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import field, replace

from tensorql.aggregations.batch import SideName
from tensorql.answer import notes
from tensorql.core.dtypes import FLOAT32
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor
from tensorql.diagnose.causes.arrangements import TRANSPOSE, reshaped, rotary_repair
from tensorql.diagnose.causes.fits import affine_repair
from tensorql.diagnose.causes.search import Probe, search
from tensorql.diagnose.evidence.sample import FLOAT16
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.terms import Term, X
from tensorql.diagnose.match.items import grouped
from tensorql.diagnose.repairs import Repair, composed
from tensorql.diagnose.structure.cuts import SLOT, Cut
from tensorql.targets.architectures import DERIVED_TENSORS, FUSED_ROLES
from tensorql.targets.conversion import Conversion, conversion_of
from tensorql.targets.roles import Role, is_omitted, roles_of, with_expert_as

_ANCHORS = 3


@dataclass(frozen=True)
class Requirement:
    """A `Requirement` is the name under which the actual must hold a tensor, and what must undo it."""

    architecture: str
    name: str
    repairs: tuple[Repair, ...]


@dataclass
class Target:
    """Each mapping by side has the reference and the actual."""

    skipped: dict[SideName, list[str]]
    """`skipped` has the tensors that the other side rightly lacks."""
    changes: dict[SideName, dict[str, Term]]
    """`changes` has what the source needs first: to lose what a conversion does, and to fit into a fusion."""
    cuts: dict[SideName, list[Cut]]
    required: dict[str, Requirement] = field(default_factory=dict)
    """`required` has the reference's names, as they are once the actual is cut or joined."""


def target_of(verifier: Verifier) -> Target | None:
    conversion = conversion_of(verifier.join.ref, verifier.join.act)
    if conversion is None:
        return None
    names = [name for name in conversion.source.catalog.name.tolist() if not is_omitted(conversion, name)]
    roles = roles_of(conversion.name, names)
    # A view may have given the file other names already, or the source may be no Hugging Face model.
    stored = set(conversion.gguf.catalog.name.tolist())
    if 2 * len(roles) < len(names) or stored.isdisjoint(role.name for role in roles.values()):
        return None
    return _Planner(verifier, conversion, roles).target()


class _Planner:
    def __init__(self, verifier: Verifier, conversion: Conversion, roles: Mapping[str, Role]) -> None:
        self._verifier = verifier
        self._conversion = conversion
        self._roles = roles
        self._source = _tensors(conversion.source)
        self._stored = _tensors(conversion.gguf)
        self._source_side: SideName = "ref" if conversion.is_from_reference else "act"
        self._gguf_side: SideName = "act" if conversion.is_from_reference else "ref"
        self._head_counts: dict[bool, int] = {}

    def target(self) -> Target:
        conversion = self._conversion
        source = self._source_side
        gguf = self._gguf_side
        omitted = [name for name in conversion.source.catalog.name.tolist() if is_omitted(conversion, name)]
        derived = [name for name in DERIVED_TENSORS if name in self._stored]
        cuts = {source: list(self._fused_in_source()), gguf: [*self._stacks(), *self._fused_in_gguf()]}
        target = Target({source: omitted, gguf: derived}, {source: dict(self._losses()), gguf: {}}, cuts)
        remade = {name for own in cuts.values() for cut in own for name in (cut.whole, *cut.parts)}
        parts = {name for cut in cuts[gguf] for name in cut.parts}
        for name, role in self._roles.items():
            ours, theirs = (name, role.name) if conversion.is_from_reference else (role.name, name)
            repairs = tuple(self._repairs(name, role))
            if name in remade:
                theirs = ours
            if name in parts and repairs and not conversion.is_from_reference:
                target.changes[source][name] = composed(*repairs)
            target.required[ours] = Requirement(conversion.name, theirs, repairs)
        if not conversion.is_from_reference:
            for name in (name for name in self._stored if name in remade):
                target.required.setdefault(name, Requirement(conversion.name, name, ()))
        return target

    def _repairs(self, name: str, role: Role) -> Iterator[Repair]:
        rules = self._conversion.architecture
        undoes = self._conversion.is_from_reference
        shape = self._source[name].shape if name in self._source else ()
        if role.is_interleaved(rules) and shape and not shape[0] % (2 * (heads := self._heads(role))):
            yield rotary_repair(heads, shape[0] // heads, 0, is_interleaved=undoes)
        if role.is_transposed(rules) and len(shape) == 2:
            yield TRANSPOSE
        # ggml has no leading axes of length 1, so `llama-quantize` drops those that the converter wrote.
        if role.name in self._stored and shape == (1, *self._stored[role.name].shape):
            yield from reshaped(shape, shape[1:]) if undoes else reshaped(shape[1:], shape)
        if offset := role.offset(rules):
            yield affine_repair(notes.Affine(offset=float(offset if undoes else -offset)))

    def _heads(self, role: Role) -> int:
        """Where no side states the number, the first tensor of the role that is interleaved shows it."""
        if role.holds_keys not in self._head_counts:
            count = self._conversion.heads(role.holds_keys)
            names = (
                name
                for name, other in self._roles.items()
                if other.kind == role.kind and other.name in self._stored
            )
            pairs = (
                []
                if count
                else [
                    (self._source[name], self._stored[self._roles[name].name])
                    for name in names
                    if name in self._source
                ]
            )
            candidates = (
                each
                for found in search(self._verifier, [Probe(*pair) for pair in pairs[:_ANCHORS]])
                for each in found
            )
            said = (repair.note for candidate in candidates for repair in candidate.hypothesis.repairs)
            found = (note.heads for note in said if isinstance(note, notes.Rotary))
            self._head_counts[role.holds_keys] = count or next(found, 1)
        return self._head_counts[role.holds_keys]

    def _losses(self) -> Iterator[tuple[str, Term]]:
        rules = self._conversion.architecture
        embeddings = self._stored.get(Role("", "token_embd", ".weight").name)
        n_kept = embeddings.shape[0] if embeddings and embeddings.shape else 0
        for name, tensor in self._source.items():
            role = self._roles.get(name)
            if role and (offset := role.offset(rules)) and tensor.dtype is FLOAT16:
                # The converter adds in float16, if that is the source's type.
                yield name, Term(f"cast(cast({{0}} + {offset}, '{FLOAT16}'), '{FLOAT32}') - {offset}", (X,))
            if (
                role
                and rules.crops_vocabulary
                and role.has_a_row_for_each_token
                and tensor.shape[:1] > (n_kept,)
            ):
                tokens = self._conversion.tokens()
                if tokens and tokens.size <= n_kept:
                    yield name, Term(f"{{0}}[:{n_kept}]", (X,))

    def _stacks(self) -> Iterator[Cut]:
        experts = grouped((role.name, name) for name, role in self._roles.items() if role.expert is not None)
        for whole, names in experts.items():
            tensor = self._stored.get(str(whole))
            if tensor and len(tensor.shape) > 2:
                yield Cut(str(whole), tensor.shape, 0, (with_expert_as(SLOT, names[0]),))

    def _fused_in_source(self) -> Iterator[Cut]:
        stored = {name: name for name in self._stored}
        for name, role in self._roles.items():
            if name in self._source and role.name not in self._stored:
                yield from _fusion(name, self._source[name], role, stored, self._stored)

    def _fused_in_gguf(self) -> Iterator[Cut]:
        names = {
            role.name: name
            for name, role in self._roles.items()
            if role.expert is None and name in self._source
        }
        for name, tensor in self._stored.items():
            if name not in names:
                yield from _fusion(name, tensor, Role.of(name), names, self._source)


def _fusion(
    name: str, whole: Tensor, role: Role, names: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> Iterator[Cut]:
    """`names` gives the other side's name for each role, and `tensors` its tensors."""
    axis, kinds = FUSED_ROLES.get(role.kind, (0, ()))
    parts = [names.get(replace(role, kind=kind).name, "") for kind in kinds]
    if parts and all(
        part in tensors and len(tensors[part].shape) == len(whole.shape) > axis for part in parts
    ):
        sizes = tuple(tensors[part].shape[axis] for part in parts)
        if sum(sizes) == whole.shape[axis]:
            yield Cut(name, whole.shape, axis, tuple(parts), sizes)


def _tensors(snapshot: Snapshot) -> dict[str, Tensor]:
    catalog = snapshot.catalog
    return {
        name: snapshot.tensor(row) for row, name in enumerate(catalog.name.tolist()) if catalog.readable[row]
    }
