"""A summary holds what a statement found besides its rows. Each kind of statement fills in its own part.

Users see it as one flat mapping, which `as_dict` makes.
"""

from __future__ import annotations

from dataclasses import asdict, field, is_dataclass
from typing import Any, Literal

from tensorql.core.records import dataclass

Verdict = Literal["equal", "rounding", "imprecise", "fault", "undecided"]


@dataclass(frozen=True)
class StatusCounts:
    """`StatusCounts` count the tensors of a comparison."""

    counts: dict[str, int]
    """`counts` has an entry for each status."""
    first: str | None = None
    """`first` names the first tensor that is neither equal nor close."""
    order: Literal["execution", "name"] = "name"


@dataclass(frozen=True)
class TraceVerdict:
    """A `TraceVerdict` says what two traces come to. Without execution order, there is no verdict."""

    verdict: Verdict | None = None
    origins: list[str] = field(default_factory=list)
    """`origins` names the tensors at which error is born."""
    replayed: bool = False
    reason: str | None = None
    """`reason` says why the verdict is `undecided`, or what else is known of where a fault lies."""


@dataclass(frozen=True)
class Located:
    """`Located` holds what `locate` adds to the verdict."""

    paired: int
    not_compared: int
    """`not_compared` counts the reference's steps that have no confirmed counterpart."""
    output_rel_l2: float | None
    precision: str
    """`precision` names the coarsest arithmetic that was declared for any step."""
    imprecise: dict[str, str]
    """`imprecise` gives the arithmetic that each step resembles, if it is noisier than declared."""
    ties: list[str]
    runs: int
    snapshots: dict[str, str]
    tokens: int | None = None
    """`tokens` counts those that were paired, if the sides hold them in other shapes."""


@dataclass(frozen=True)
class Impact:
    """`Impact` holds what `impact` measured. Several forms without a budget have only `totals`."""

    measure: str
    total: float | None
    total_se: float | None
    explained: float | None
    """`explained` is the sum of the shares."""
    adds_up: bool
    batches: int
    points: int
    """`points` is the most that any batch took on the way between the two sets of weights."""
    totals: dict[str, float]
    predicted: float | None = None
    nbytes: int | None = None


@dataclass(frozen=True)
class FoldedPattern:
    """A `FoldedPattern` stands for the tensors of one name pattern that differ in the same way."""

    pattern: str
    status: str | None
    cause: str
    convention: bool
    detail: str
    max_rel_l2: float | None
    names: list[str]
    form: str = ""
    """`form` lists the kinds of fact in `detail`, so that like lines can be joined."""


@dataclass(frozen=True)
class Diagnosis:
    """A `Diagnosis` holds what `why` found."""

    causes: dict[str, int]
    fix: str | None
    """`fix` holds the steps that undo every difference that steps can undo."""
    view: str | None
    """`view` holds those of them that undo conventions."""
    exceptions: list[str]
    patterns: list[FoldedPattern]
    snapshots: list[str]
    """`snapshots` holds the two sides, as a statement to paste names them."""
    exception_patterns: list[FoldedPattern] = field(default_factory=list)
    outliers: list[str] = field(default_factory=list)
    unfixed: list[str] = field(default_factory=list)
    """`unfixed` names the tensors that are still wrong after `fix`."""
    reference_view: str | None = None
    """`reference_view` holds the steps that the reference needs beside `fix` or `view`."""


@dataclass(frozen=True)
class Aligned:
    """`Aligned` holds the steps that `with align = true` applied, if it found any."""

    view: str | None
    reference_view: str | None = None
    withheld: str | None = None
    """`withheld` is the whole view, where a gate has left out steps that could be undoing a bug."""
    by_token: str | None = None
    """`by_token` says which tokens were paired, if the runs hold them in other shapes."""


@dataclass(frozen=True)
class Watched:
    watchpoints: list[dict[str, Any]]
    nodes: dict[str, str]
    """`nodes` gives the graph node of each tensor that has one."""
    pinned: dict[str, int | str]


@dataclass(frozen=True)
class Peeked:
    shape: list[int]
    dtype: str | None = None


@dataclass(frozen=True)
class PlanCost:
    tasks: int
    workers: int
    bytes_to_read: int
    bytes_skipped: int
    memory: int


@dataclass
class AnswerSummary:
    """A field is None where the statement has nothing to say of it."""

    selected: int | None = None
    statuses: StatusCounts | None = None
    trace: TraceVerdict | None = None
    watched: Watched | None = None
    peeked: Peeked | None = None
    complete: bool | None = None
    """`complete` is False if `limit` stopped the reading early."""
    located: Located | None = None
    impact: Impact | None = None
    within_noise: int | None = None
    diagnosis: Diagnosis | None = None
    values_differ: list[str] | None = None
    unread: list[str] | None = None
    compared_pct: float | None = None
    plan: PlanCost | None = None
    bytes_read: int | None = None
    aligned: Aligned | None = None
    seconds: float | None = None

    @property
    def in_execution_order(self) -> bool:
        return self.statuses is not None and self.statuses.order == "execution"

    @property
    def verdict(self) -> Verdict | None:
        return self.trace.verdict if self.trace else None

    @property
    def origins(self) -> list[str]:
        return self.trace.origins if self.trace else []

    @property
    def exceptions(self) -> list[str]:
        return self.diagnosis.exceptions if self.diagnosis else []

    def as_dict(self) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in vars(self).items():
            if isinstance(value, StatusCounts):
                flat |= {**value.counts, "first": value.first, "order": value.order}
            elif isinstance(value, Aligned):
                flat |= {"view": value.view, "aligned": value.view}
                flat |= {key: text for key, text in asdict(value).items() if text}
            elif is_dataclass(value) and not isinstance(value, type):
                flat |= asdict(value)
            elif value is not None:
                flat[key] = value
        return flat
