"""The findings of `why` are folded by name pattern, as plain data for the summary."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorql.answer import notes
from tensorql.answer.causes import CAUSES
from tensorql.answer.notes import Finding, Note
from tensorql.answer.summary import FoldedPattern
from tensorql.core.records import dataclass
from tensorql.names.families import families
from tensorql.output.notes import worded

_MEASURES = notes.Remainder | notes.Counts | notes.AbovePeers | notes.AboveCost | notes.AboveKnownGood


@dataclass(frozen=True)
class FoundRow:
    name: str
    status: str
    finding: Finding


class Folder:
    def __init__(self, ref_names: Iterable[str], act_names: Iterable[str]) -> None:
        members = {**families(act_names), **families(ref_names)}
        patterns = {name: member.pattern for name, member in members.items()}
        modules = {name.rpartition(".")[0]: pattern.rpartition(".")[0] for name, pattern in patterns.items()}
        self._patterns = modules | patterns

    def differences(self, rows: Sequence[FoundRow]) -> list[FoldedPattern]:
        """Leave out the exceptions, and the second row of a tensor that has a name on each side."""
        first_rows = (
            row
            for row in rows
            if row.status != "extra" or row.finding.cause in ("unknown", "tied", "omitted")
        )
        return self._folded(row for row in first_rows if not row.finding.is_exception)

    def exceptions(self, rows: Sequence[FoundRow]) -> list[FoldedPattern]:
        """A wrong setting comes first, since it may be the cause of the others."""
        found = self._folded(row for row in rows if row.finding.is_exception)
        return sorted(found, key=lambda pattern: pattern.cause != "setting")

    def _spell(self, name: str) -> str:
        return self._patterns.get(name, name)

    def _general(self, said: Iterable[Note]) -> str:
        return worded((note for note in said if not isinstance(note, _MEASURES)), self._spell)

    def _folded(self, rows: Iterable[FoundRow]) -> list[FoldedPattern]:
        groups: dict[tuple[str, str, str, str], list[FoundRow]] = {}
        for row in rows:
            finding = row.finding
            pattern = row.name if finding.is_outlier else self._spell(row.name)
            key = pattern, finding.symptom or finding.cause, self._general(finding.shared), row.status
            groups.setdefault(key, []).append(row)
        return [self._pattern(*key, group) for key, group in groups.items()]

    def _pattern(
        self, pattern: str, cause: str, shared: str, status: str, rows: list[FoundRow]
    ) -> FoldedPattern:
        findings = [row.finding for row in rows]
        names = [row.name for row in rows]
        is_convention = CAUSES[cause].can_be_convention and bool(shared) and not findings[0].is_exception
        is_convention &= not findings[0].is_outlier and findings[0].symptom is None
        if len(set(names)) == 1:
            pattern = names[0]
            detail = worded(note for note in findings[0].notes if not isinstance(note, notes.Remainder))
        else:
            details = list(dict.fromkeys(self._general(finding.notes) for finding in findings))
            detail = details[0] if len(details) == 1 else shared
            if len(details) > 1 and cause != "unknown" and not is_convention:
                detail = f"e.g. {details[0]}"
            if any(
                isinstance(note, notes.ShouldBe) and isinstance(note.place, notes.PartOf)
                for note in findings[0].notes
            ):
                detail = f"e.g. for '{names[0]}', {worded(findings[0].notes)}"
        errors = [finding.remains for finding in findings if finding.remains is not None]
        form = " ".join(map(_kind_of, findings[0].shared))
        return FoldedPattern(
            pattern, status, cause, is_convention, detail, max(errors, default=None), names, form
        )


def _kind_of(note: Note) -> str:
    return note.name if isinstance(note, notes.Remark) else type(note).__name__
