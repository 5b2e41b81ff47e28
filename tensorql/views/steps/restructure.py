"""`split`, `unstack`, `stack` and `gather` cut tensors apart or join them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate, count, pairwise

from tensorql.core.catalog import NULL
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.core.units import counted
from tensorql.language import ast, values
from tensorql.names.patterns import Pattern
from tensorql.views.operations.concat import concatenated, stacked
from tensorql.views.operations.derived import checked_axis
from tensorql.views.operations.reshape import reshaped
from tensorql.views.operations.slice import sliced_along
from tensorql.views.operations.undecodable import over
from tensorql.views.steps.arguments import pattern_of
from tensorql.views.steps.draft import ViewDraft, latest_seq, making

_ABSENT = ast.Literal(None)


def _collision_hint(_: int) -> str:
    return "use each wildcard of the pattern in the new names, or skip the tensor that is in the way"


def split(
    draft: ViewDraft,
    pattern_node: ast.Node,
    templates: ast.ListOf,
    sizes: ast.Node,
    groups: ast.Node,
    axis_node: ast.Node,
) -> None:
    pattern = pattern_of(pattern_node)
    axis = values.integer(axis_node, "the axis")
    fillers = [pattern.filler(values.text(template, "a template")) for template in templates.items]
    n_groups = 1 if groups == _ABSENT else values.integer(groups, "groups")
    given = None if sizes == _ABSENT else values.integers(sizes, "a size")
    if n_groups < 1:
        raise TensorQLError("groups must be at least 1", groups.span)
    if given is not None and len(given) != len(fillers):
        message = f"there are {counted(len(given), 'size')} for {counted(len(fillers), 'part')}"
        raise TensorQLError(message, sizes.span)

    def part(number: int, inputs: Sequence[Tensor]) -> Tensor:
        (fused,) = inputs
        shape = inputs[0].shape
        at = checked_axis(axis, len(shape))
        edges = list(accumulate(_shares(shape[at], len(fillers), given, n_groups), initial=0))
        start, stop = edges[number : number + 2]
        grouped = reshaped(fused, (*shape[:at], n_groups, edges[-1], *shape[at + 1 :]))
        shares = sliced_along(grouped, at + 1, slice(start, stop))
        return reshaped(shares, (*shape[:at], n_groups * (stop - start), *shape[at + 1 :]))

    found = draft.matches("split", pattern)
    draft.remove(found)
    for row, captures in found.items():
        fused = draft.tensor(row)
        columns = draft.columns_at(row)
        with making(partial(draft.label, row)):
            for number, fill in enumerate(fillers):
                draft.add(fill(captures), over(partial(part, number), [fused]), columns, _collision_hint)


def _shares(length: int, n_parts: int, sizes: Sequence[int] | None, n_groups: int) -> list[int]:
    """Return how much of one group each part takes."""
    groups = f" in each of {n_groups} groups" if n_groups > 1 else ""
    if sizes is None:
        if length % (n_parts * n_groups):
            hint = "give the parts' sizes, as in: sizes [8, 4, 4]"
            message = f"an axis of {length} does not divide into {n_parts} equal parts{groups}"
            raise TensorQLError(message, hints=[hint])
        return [length // (n_parts * n_groups)] * n_parts
    whole = list(sizes)
    if whole.count(-1) == 1:
        whole[whole.index(-1)] = length - sum(whole) - 1
    if min(whole) < 0 or sum(whole) != length:
        raise TensorQLError(
            f"sizes {list(sizes)} do not add up to the axis's {length}",
            hints=["each size is that of a whole part, over all groups"] if groups else [],
        )
    if any(size % n_groups for size in whole):
        raise TensorQLError(f"sizes {whole} do not give an equal share{groups}")
    return [size // n_groups for size in whole]


def _index_placeholder(has: Pattern, lacks: Pattern) -> str:
    extra = set(has.wildcards) - {"*", *lacks.wildcards}
    if len(extra) != 1:
        raise TensorQLError(
            f"'{has.text}' needs exactly one placeholder that '{lacks.text}' lacks, for the index",
            hints=["as in 'layers.w' for the whole and 'layers.{n}.w' for each index"],
        )
    return extra.pop()


def unstack(draft: ViewDraft, pattern_node: ast.Node, template_node: ast.Node, axis_node: ast.Node) -> None:
    pattern = pattern_of(pattern_node)
    template = pattern_of(template_node)
    axis = values.integer(axis_node, "the axis")
    fill = Pattern(pattern.text + _index_placeholder(template, pattern)).filler(template.text)
    found = draft.matches("unstack", pattern)
    wholes = {}
    for row in found:
        whole = draft.tensor(row)
        if isinstance(whole, Undecodable) and not -len(whole.shape) <= axis < len(whole.shape):
            draft.warnings.append(f"'{draft.label(row)}' is not unstacked: {whole.problem}")
        else:
            wholes[row] = whole
    draft.remove(wholes)
    for row, whole in wholes.items():
        with making(partial(draft.label, row)):
            at = checked_axis(axis, len(whole.shape))
            columns = draft.columns_at(row)
            if not whole.shape[at]:
                raise TensorQLError(f"axis {at} of {list(whole.shape)} is empty, so nothing would be left")
            draft.require_room(whole.shape[at])
            for index in range(whole.shape[at]):
                name = fill((*found[row], str(index)))
                draft.add(name, sliced_along(whole, at, index), columns, _collision_hint)


def stack(draft: ViewDraft, pattern_node: ast.Node, template_node: ast.Node, axis_node: ast.Node) -> None:
    pattern = pattern_of(pattern_node)
    template = pattern_of(template_node)
    axis = values.integer(axis_node, "the axis")
    placeholder = _index_placeholder(pattern, template)
    fill = pattern.filler(template.text)
    place = pattern.wildcards.index(placeholder)
    stacks: dict[tuple[str, Hashable], list[tuple[int, int]]] = {}
    unnumbered = []
    for row, captures in draft.matches("stack", pattern).items():
        if (index := captures[place]).isdecimal() and len(index) < 19:
            key = fill(captures), tuple(draft.coordinates_at(row).items())
            stacks.setdefault(key, []).append((int(index), row))
        else:
            unnumbered.append(draft.label(row))
    if not stacks:
        raise TensorQLError(f"nothing is stacked, since {placeholder} is not a number: {some_of(unnumbered)}")
    if unnumbered:
        draft.warnings.append(f"not stacked, since {placeholder} is not a number: {some_of(unnumbered)}")
    draft.remove(row for members in stacks.values() for _, row in members)
    label_by_length: dict[int, str] = {}
    for (name, _), members in stacks.items():
        members.sort()
        rows = [row for _, row in members]
        label_by_length.setdefault(len(rows), draft.label(rows[0], name))
        with making(partial(draft.label, rows[0], name)):
            _require_consecutive(draft, members, placeholder)
            tensor = over(partial(stacked, axis=axis), [draft.tensor(row) for row in rows])
        columns = draft.columns_at(rows[0])
        shared = {
            key: value
            for key, value in columns.items()
            if all(draft.value(row, key) == value for row in rows)
        }
        draft.add(name, tensor, {**shared, "seq": latest_seq(draft, rows)}, _collision_hint)
    if len(label_by_length) > 1:
        shortest = min(label_by_length)
        longest = max(label_by_length)
        raise TensorQLError(
            f"the stack '{label_by_length[shortest]}' is short: {placeholder} runs to {shortest - 1} there, "
            f"and to {longest - 1} in '{label_by_length[longest]}'",
            hints=["if their lengths are meant to differ, give each a stack step of its own"],
        )


def _require_consecutive(draft: ViewDraft, members: Sequence[tuple[int, int]], placeholder: str) -> None:
    first_index, first_row = members[0]
    if first_index:
        raise TensorQLError(
            f"the stack lacks its start: no tensor has {placeholder} = 0, before '{draft.names[first_row]}'",
            hints=["to stack just these, name each: derive 'w' from stack(tensor('w.1'), tensor('w.2'))"],
        )
    for (index, row), (next_index, next_row) in pairwise(members):
        both = f"'{draft.names[row]}' and '{draft.names[next_row]}'" if next_index != index + 1 else ""
        if next_index == index:
            hint = "use each other wildcard of the pattern in the new name"
            raise TensorQLError(f"{both} would both be index {index}", hints=[hint])
        if both:
            raise TensorQLError(
                f"the stack has a gap: no tensor has {placeholder} = {index + 1}, between {both}"
            )


def gather(draft: ViewDraft, pattern: ast.Node, axis_node: ast.Node) -> None:
    """A joined tensor takes rank 0, beside the replicated tensors that `[rank=0]` then picks."""
    axis = values.integer(axis_node, "the axis")
    found = draft.matches("gather", pattern_of(pattern))
    if "rank" not in draft.coordinates:
        hint = "open the shards as one snapshot, as in 'rank{rank}.safetensors'"
        raise TensorQLError("gather joins shards over rank, and this snapshot has no rank", hints=[hint])
    shards: dict[Hashable, list[int]] = {}
    for row in sorted(found, key=lambda row: draft.value(row, "rank")):
        if row not in draft.gathered:
            others = (draft.value(row, key) for key in draft.coordinates if key != "rank")
            shards.setdefault((draft.names[row], *others), []).append(row)
    joins_all = len(found) == len(draft)
    for rows in shards.values():
        _require_every_rank(draft, rows)
        with making(partial(draft.names.__getitem__, rows[0])):
            joined = over(partial(concatenated, axis=axis), [draft.tensor(row) for row in rows])
        draft.remove(rows[1:])
        draft.set_tensors({rows[0]: joined})
        draft.gathered.add(rows[0])
    if joins_all:
        draft.drop_rank()


def _require_every_rank(draft: ViewDraft, shards: Sequence[int]) -> None:
    ranks = {draft.value(row, "rank") for row in shards}
    label = draft.label(shards[0])
    if NULL in ranks:
        raise TensorQLError(f"cannot gather '{label}', which has no rank")
    absent = next(rank for rank in count() if rank not in ranks)
    if absent < draft.n_ranks(shards[0]):
        raise TensorQLError(
            f"cannot gather '{label}': rank {absent} has no such tensor",
            hints=[f"gather needs a shard from each rank, from 0 to {draft.n_ranks(shards[0]) - 1}"],
        )
