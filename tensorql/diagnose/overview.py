"""The findings of `why` folded by name pattern, as plain data for the summary."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorql.answer.summary import FoldedPattern
from tensorql.core.statuses import EXTRA, STATUSES
from tensorql.diagnose.findings import Finding
from tensorql.diagnose.hypothesis import Outcome
from tensorql.names.families import families
from tensorql.relational.join import Join

_QUOTED = re.compile(r"(?<!\w)'([^']*)'")
_SLICE = re.compile(r"slice \d+ along")
_SYMPTOMS = ("unknown", "inherited", "localized", "constant", "overflow", "inputs_differ")


def patterns(
    join: Join, outcomes: Mapping[int, Outcome], findings: Mapping[int, Finding]
) -> list[FoldedPattern]:
    """Leaves out the exceptions, and the second row of a tensor that has a name on each side."""
    members = {**families(join.act.catalog.name.tolist()), **families(join.ref.catalog.name.tolist())}
    general = {name: member.pattern for name, member in members.items()}
    general |= {
        name.rpartition(".")[0]: pattern.rpartition(".")[0] for name, pattern in general.items()
    } | general
    groups: dict[tuple[str, str, str, str], list[int]] = {}
    for row, finding in findings.items():
        code, name = outcomes[row].status, join.catalog.name[row]
        if not finding.exception and (code != EXTRA or finding.cause in ("unknown", "tied")):
            gist = _SLICE.sub(
                "a slice along", _QUOTED.sub(lambda q: f"'{general.get(q[1], q[1])}'", finding.gist)
            )
            key = general[name], finding.unsettled or finding.cause, gist, STATUSES[code]
            groups.setdefault(key, []).append(row)
    found = []
    for (pattern, cause, gist, status), rows in groups.items():
        names, details = join.catalog.name[rows].tolist(), {findings[row].detail for row in rows}
        errors = [error for row in rows if (error := findings[row].remains) is not None]
        found.append(
            FoldedPattern(
                pattern=pattern if len(set(names)) > 1 else names[0],
                status=status,
                cause=cause,
                convention=cause not in _SYMPTOMS and bool(gist),
                detail=details.pop() if len(details) == 1 else gist,
                max_rel_l2=max(errors, default=None),
                names=names,
            )
        )
    return found
