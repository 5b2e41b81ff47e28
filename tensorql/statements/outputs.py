"""No output replaces an input, the store or the script. That is checked before the first statement runs."""

from __future__ import annotations

import glob
import mmap
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field

from tensorql.core.errors import TensorQLError, located
from tensorql.core.records import dataclass
from tensorql.execution.session import Session
from tensorql.expr.headings import heading_of
from tensorql.formats.source import open_source
from tensorql.io.location import locate
from tensorql.io.urls import is_url
from tensorql.language import ast, values
from tensorql.names.placeholders import PLACEHOLDER
from tensorql.statements.named_paths import paths_in, paths_of_lets, possible_paths
from tensorql.store.layout import METADATA

_HINTS = ("choose another path",)


@dataclass
class ProtectedPaths:
    """A script's reports must leave these paths as they are. They are spelled as the user wrote them."""

    session: Session
    script: str | None = None
    sources: list[str] = field(default_factory=list)
    exports: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    """`guesses` holds text that may be a source's path."""
    headings: set[str] = field(default_factory=set)
    """`headings` holds the columns that the script selects, by which its earlier reports are known."""

    @staticmethod
    def of(
        session: Session,
        statements: Sequence[ast.Statement],
        parameters: Mapping[str, object],
        script: str | None,
    ) -> ProtectedPaths:
        protected = ProtectedPaths(session, script, list(paths_of_lets(session.lets.values())))
        for statement in statements:
            protected.sources += paths_in(statement, parameters)
            protected.exports += _export_paths(statement)
            protected.headings.update(_headings(statement))
        return protected

    @staticmethod
    def of_unparsed(
        session: Session, text: str, parameters: Mapping[str, object], script: str | None
    ) -> ProtectedPaths:
        return ProtectedPaths(session, script, guesses=possible_paths(text, parameters))

    def check_report(self, path: str) -> None:
        from tensorql.output.earlier import is_report

        target = _real(path)
        if target is None or (os.path.exists(target) and not os.path.isfile(target)):
            return  # A device is written to, not replaced. The rest is no path for a report.
        _check_not_script(path, target, self.script)
        store = self.session.store.location
        if _is_of_store(target, _real(store)):
            raise TensorQLError(f"cannot write '{path}': it lies in the store", hints=_HINTS)
        for export in self.exports:
            if _lies_in(target, _real(export)):
                raise TensorQLError(f"cannot write '{path}': the script exports to '{export}'", hints=_HINTS)
        for source in self.sources:
            if _is_same(target, _real(source)):
                raise _input_refusal(path, source)
        if os.path.exists(target) and not is_report(target, self.headings):
            _check_no_part(path, target, [*self.sources, *self.guesses, store], self.session)


def check_outputs(
    session: Session,
    statements: Sequence[ast.Statement],
    parameters: Mapping[str, object],
    script: str | None = None,
) -> None:
    """Check `into` and `export`. `script` is the path of the file that holds the statements."""
    nodes = [_explained(statement).clauses.into for statement in statements]
    if reports := [node for node in nodes if node is not None]:
        protected = ProtectedPaths.of(session, statements, parameters, script)
        for node in reports:
            with located(node.span):
                protected.check_report(values.text(node))
    if any(map(_export_paths, statements)):
        _check_exports(session, statements, parameters, script)


def _check_exports(
    session: Session,
    statements: Sequence[ast.Statement],
    parameters: Mapping[str, object],
    script: str | None,
) -> None:
    """What a script reads only after it has exported it is no input. `export` guards its own source."""
    inputs: list[str] = []
    exported: set[str] = set()
    for statement in statements:
        for path in _export_paths(statement):
            targets = set(map(os.path.realpath, _existing(path))) - exported
            with located(statement.span):
                for target in targets:
                    _check_not_script(path, target, script)
                    _check_no_part(path, target, inputs, session)
            exported |= targets
        inputs += paths_in(statement, parameters)


def _explained(statement: ast.Statement) -> ast.Statement:
    """Return the statement that runs."""
    while isinstance(statement, ast.Explain) and statement.analyze:
        statement = statement.explained
    return statement


def _export_paths(statement: ast.Statement) -> list[str]:
    statement = _explained(statement)
    if statement.verb != "export" or statement.target is None:
        return []
    return [values.text(statement.target, "the path")]


def _headings(statement: ast.Statement) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Selection) and node.expression:
            yield node.alias or heading_of(node.expression)


def _is_of_store(target: str, store: str | None) -> bool:
    """The store need not be there yet. A report may lie at its top, since it may be the working folder."""
    folder, name = os.path.split(target)
    if _is_same(folder, store):
        return name == METADATA
    return _lies_in(target, store)


def _check_not_script(path: str, target: str, script: str | None) -> None:
    if script is not None and _is_same(target, os.path.expanduser(script)):
        raise TensorQLError(f"cannot write '{path}': it is the script", hints=_HINTS)


def _check_no_part(path: str, target: str, sources: Collection[str], session: Session) -> None:
    for source in dict.fromkeys(sources):
        for member in _existing(source):
            if _lies_in(target, os.path.realpath(member)):
                raise _input_refusal(path, source)
            if any(_is_same(target, part) for part in _parts(member, target, session)):
                raise _input_refusal(path, source)


def _input_refusal(path: str, source: str) -> TensorQLError:
    what = "an input" if _is_same(_real(path), _real(source)) else f"a part of the input '{source}'"
    return TensorQLError(f"cannot write '{path}': it would replace {what}", hints=_HINTS)


def _parts(source: str, target: str, session: Session) -> Iterable[str]:
    """Return the files that belong to a source, such as the shards of an index."""
    if os.path.isdir(source):
        return _files_under(source)
    try:
        return open_source(source, session.store.resources).inputs
    except TensorQLError:
        # A damaged index or graph does not say what its parts are, but it still holds their names.
        return [target] if _mentions(source, os.path.basename(target)) else []


def _files_under(folder: str) -> Iterator[str]:
    """Links are followed, since a model cache is made of them."""
    entered: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in entered:
            folders.clear()
        else:
            entered.add(real)
            yield from (os.path.join(parent, name) for name in names)


def _mentions(path: str, name: str) -> bool:
    if not os.path.isfile(path):
        return False
    with (
        suppress(OSError, ValueError),  # It cannot be read, or it is empty.
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(os.fsencode(name)) >= 0
    return False


def _existing(path: str) -> list[str]:
    """Return what a path or a series stands for on this machine, even if the series has gaps."""
    absolute = _local(path)
    if absolute is None:
        return []
    if os.path.exists(absolute):
        return [absolute]
    return glob.glob(PLACEHOLDER.sub(lambda key: "*" if key[1] == "run" else "[0-9]*", glob.escape(absolute)))


def _local(path: str) -> str | None:
    if not path or "\0" in path or is_url(path.removeprefix("file://")):
        return None
    return locate(path).path


def _real(path: str) -> str | None:
    absolute = _local(path)
    return absolute and os.path.realpath(absolute)


def _is_same(first: str | None, second: str | None) -> bool:
    """They may be the same by a hard link, or in another case on a disk that ignores case."""
    if first is None or second is None:
        return False
    with suppress(OSError):
        return os.path.samefile(first, second)
    return first == second


def _lies_in(target: str, outer: str | None) -> bool:
    """Tell whether a real path is `outer`, or anything inside it."""
    while not _is_same(target, outer):
        parent = os.path.dirname(target)
        if parent == target:
            return False
        target = parent
    return True
