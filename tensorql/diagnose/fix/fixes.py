"""A fix is written as the steps of a view: for one tensor, and joined for the whole snapshot."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorql.core.boxes import Shape
from tensorql.core.errors import some_of
from tensorql.core.records import dataclass
from tensorql.diagnose.fix.terms import Term, X
from tensorql.language.parser import MAX_SCRIPT_LENGTH
from tensorql.language.values import quoted
from tensorql.names import rename_rules as rules
from tensorql.names.rename_rules import literal
from tensorql.relational.join import Join

_MAX_LENGTH = MAX_SCRIPT_LENGTH * 9 // 10


@dataclass(frozen=True)
class Change:
    """A `Change` is what becomes of one tensor of the actual."""

    source: str
    target: str | None
    """`target` is its name afterwards, or None to skip it."""
    expression: Term = X
    displaces: bool = False
    """`displaces` says that another tensor has the target's name, and moves too."""

    def steps(self) -> list[str]:
        if self.target is None:
            return [f"skip {literal(self.source)}"]
        steps = []
        if self.displaces:
            steps.append(f"map {literal(self.target)} to tensor({literal(self.source)})")
        elif self.target != self.source:
            steps.append(rules.rename_step(self.source, self.target))
        if self.expression != X:
            steps.append(f"map {literal(self.target)} to {self.expression.text()}")
        return steps


@dataclass(frozen=True)
class Copy:
    """A `Copy` is a tensor to add, made from another once that has been changed."""

    name: str
    expression: Term


@dataclass(frozen=True)
class Fix:
    act_row: int
    """`act_row` is the row of the join whose actual tensor is changed."""
    change: Change
    copy: Copy | None = None

    def steps(self) -> list[str]:
        copies = {self.copy.name: self.copy.expression} if self.copy else {}
        return [*self.change.steps(), *derive_steps(copies, [])]


def skip_step(skipped: Collection[str], names: list[str]) -> list[str]:
    return [f"skip {', '.join(rules.covering(skipped, names))}"] if skipped else []


def map_steps(expressions: Mapping[str, Term], names: list[str]) -> list[str]:
    """Return steps that change each of these tensors, and no other of `names`."""
    plain: dict[Term, list[str]] = {}
    for name, term in expressions.items():
        if term != X and not term.names:
            plain.setdefault(term, []).append(name)
    steps = [
        f"map {pattern} to {term.text()}"
        for term, targets in plain.items()
        for pattern in rules.covering(targets, names)
    ]
    wanted = {name: (term.form, term.names) for name, term in expressions.items() if term.names}
    for pattern, templates, name in rules.generalised(wanted, names):
        term = expressions[name]
        steps.append(f"map {quoted(pattern)} to {term.text(dict(zip(term.names, templates)))}")
    return steps


def derive_steps(expressions: Mapping[str, Term], names: Sequence[str]) -> list[str]:
    """Return steps that add these tensors only. The first input of each decides what a pattern makes."""
    steps = []
    pending = dict(expressions)
    while pending:
        made = {term.names[0]: name for name, term in reversed(pending.items())}
        terms = {first: pending.pop(name) for first, name in reversed(made.items())}
        wanted = {first: (term.form, (made[first], *term.names[1:])) for first, term in terms.items()}
        for pattern, (target, *others), first in rules.generalised(wanted, names):
            templates = dict(zip(terms[first].names, (pattern, *others)))
            steps.append(f"derive {quoted(target)} from {terms[first].text(templates)}")
    return steps


def joined_text(steps: Sequence[str], warnings: list[str]) -> str | None:
    text = " | ".join(steps)
    if len(text) > _MAX_LENGTH:
        warnings.append("the fixes are too long to join in one statement; narrow it with 'where'")
    return text if 0 < len(text) <= _MAX_LENGTH else None


def joined_steps(join: Join, fixes: Iterable[Fix], sound: Collection[int], warnings: list[str]) -> list[str]:
    """Return one view for all `fixes`. It must leave the `sound` rows, which match as they are, alone."""
    fixes = list(fixes)
    if not fixes:
        return []
    changes = _agreed_changes(join, fixes, sound, warnings)
    _drop_longest(changes, warnings)
    names = list(dict.fromkeys(join.act.catalog.name.tolist()))
    reserved = set(join.ref.catalog.name.tolist())
    skipped = dict.fromkeys(name for name, change in changes.items() if change.target is None)
    steps = skip_step(skipped, names)
    names = [name for name in names if name not in skipped]
    renames = {name: change.target for name, change in changes.items() if change.target not in (None, name)}
    operands = {name for change in changes.values() for name in change.expression.names}
    loose = set(names) - reserved - renames.keys() - operands
    renaming, names = rules.rename_steps(renames, names, loose, reserved)
    steps += renaming
    steps += map_steps(
        {change.target: change.expression for change in changes.values() if change.target}, names
    )
    present = set(names)
    copies = {
        fix.copy.name: fix.copy.expression
        for fix in fixes
        if fix.copy and fix.copy.name not in present and changes.get(fix.change.source) == fix.change
    }
    return steps + derive_steps(copies, names)


def _agreed_changes(
    join: Join, fixes: list[Fix], sound: Collection[int], warnings: list[str]
) -> dict[str, Change]:
    """A step acts on a name at every coordinate, so all the tensors of one name must want it."""
    catalog = join.act.catalog
    act_rows = join.act_rows
    wanted: dict[str, set[Change]] = {}
    for fix in fixes:
        wanted.setdefault(fix.change.source, set()).add(fix.change)
    shapes: dict[str, set[Shape]] = {}
    if catalog.coordinates:
        for name in (catalog.name[act_rows[row]] for row in sound):
            wanted.get(name, set()).add(Change(name, name))
        fixed = {(fix.change.source, catalog.shape[act_rows[fix.act_row]]) for fix in fixes}
        for name, shape in set(zip(catalog.name.tolist(), catalog.shape.tolist())) - fixed:
            shapes.setdefault(name, set()).add(shape)
    changes = {name: next(iter(own)) for name, own in wanted.items() if len(own) == 1}
    changes = {
        name: change for name, change in changes.items() if change.expression == X or name not in shapes
    }
    names = set(catalog.name.tolist())
    while blocked := _blocked(changes, names):
        changes = {name: change for name, change in changes.items() if name not in blocked}
    if left_out := [name for name in wanted if name not in changes]:
        advice = "pin a coordinate, as in act[step=0]" if catalog.coordinates else "their new names are taken"
        warnings.append(f"the joined fix leaves out {some_of(left_out)}; {advice}")
    return changes


def _blocked(changes: dict[str, Change], names: set[str]) -> set[str]:
    """Name those whose new name would be taken."""
    staying = {name for name in names if name not in changes or changes[name].target == name}
    blocked = set()
    for name, change in changes.items():
        if change.target is not None and change.target != name:
            if change.target in staying:
                blocked.add(name)
            staying.add(change.target)
    return blocked


def _drop_longest(changes: dict[str, Change], warnings: list[str]) -> None:
    """Lists of thousands of positions can outgrow a script."""
    lengths = {change.expression: len(change.expression.text()) for change in changes.values()}
    dropped = set()
    for expression in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if sum(lengths.values()) <= _MAX_LENGTH // 2:
            break
        dropped.add(expression)
        del lengths[expression]
    if names := [name for name, change in changes.items() if change.expression in dropped]:
        changes.update({name: Change(name, changes[name].target) for name in names})
        warnings.append(f"the joined fix leaves out the long fixes of {some_of(names)}; see their rows")
