"""A statement returns an answer, which is plain data that every renderer can draw."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import field
from typing import Any

from tensorql.answer.chart import Chart
from tensorql.answer.summary import AnswerSummary
from tensorql.core.records import dataclass

Table = dict[str, list[Any]]
"""A table's columns hold None, bool, int, float, complex, str, or lists of those."""


@dataclass(frozen=True)
class Judgement:
    """A `Judgement` is one row that a gate judged."""

    name: str
    failure: str | None
    """`failure` says in one line why the row failed."""


@dataclass(frozen=True)
class Culprit:
    """A `Culprit` is the worst tensor of a failed gate. `index` is None if no element is to blame."""

    name: str
    detail: str
    index: list[int] | None = None
    ref_value: complex | None = None
    act_value: complex | None = None


@dataclass(frozen=True)
class Limit:
    """A `Limit` is one comparison in a gate's condition. Its lists follow the judgements."""

    quantity: str
    values: list[float | None]
    bounds: list[float | None]
    statuses: list[str]
    is_met: list[bool]


@dataclass(frozen=True)
class Gate:
    condition: str
    n_judged: int
    n_failed: int
    vacuous: bool
    """A gate is vacuous if nothing was compared, which fails it whatever the rows say."""
    culprit: Culprit | None
    judgements: Callable[[], list[Judgement]]
    n_seen: float = 0
    """`n_seen` counts the elements that the gate rests on."""
    notes: tuple[str, ...] = ()
    """`notes` holds what the verdict must add, such as the plain values that differ."""
    warnings: tuple[str, ...] = ()
    limits: Callable[[], list[Limit]] = list
    failed_rows: Sequence[int] | None = None
    """`failed_rows` lists the measured tensors or slices that failed, alone or in a group, if known."""

    @property
    def passed(self) -> bool:
        return not self.n_failed and not self.vacuous


@dataclass(frozen=True)
class Histogram:
    name: str
    quantity: str
    """`quantity` is `value` or `abs_err`."""
    edges: list[float]
    counts: list[int]
    n_nonfinite: int = 0


@dataclass(frozen=True)
class Heatmap:
    """A heatmap holds the largest error in each cell of a grid over the last two axes.

    A cell with an unmatched NaN or inf is NaN.
    """

    name: str
    row_edges: list[int]
    column_edges: list[int]
    cells: list[list[float]]


@dataclass(frozen=True)
class Profile:
    """A `Profile` is every selected row of a diff in `seq` order. `rel_l2` is None for a broken row."""

    names: list[str]
    statuses: list[str]
    rel_l2: list[float | None]
    of_run: list[float | None] | None = None
    """Where `rel_l2` is each step's own error, `of_run` may give that of the whole run up to there.

    It is NaN where that run has a NaN or an infinity.
    """


@dataclass(frozen=True)
class Sides:
    names: tuple[str, ...]
    """`names` are those of the snapshots, without their views. The reference is first."""
    drawing: str = ""
    """`drawing` is the statement that draws their tensors, as in `heatmap ref act with atol = 0`."""
    identity: Hashable | None = None
    """`identity` is the same for statements that compare the same values in the same way, if it is known."""


@dataclass
class Answer:
    statement: str
    """`statement` is the verb: `diff`, `ingest`, `explain`."""
    table: Table = field(default_factory=dict)
    summary: AnswerSummary = field(default_factory=AnswerSummary)
    warnings: list[str] = field(default_factory=list)
    text: str = ""
    """`text` is the statement as written."""
    message: str | None = None
    """`message` is prose to show in place of the table, such as "ingested 3 tensors as ref"."""
    label: str | None = None
    gate: Gate | None = None
    written: str | None = None
    """`written` is the path that `into` wrote."""
    profile: Callable[[], Profile] | None = None
    figures: Sequence[Histogram | Heatmap] = ()
    """`figures` holds what `hist` and `heatmap` draw."""
    details: Callable[..., Sequence[Histogram | Heatmap]] | None = None
    """`details` gives figures for a diff's worst tensors, among any rows given.

    Calling it reads them again.
    """
    notes: list[str] = field(default_factory=list)
    """`notes` holds what the footer must add. A gate repeats them."""
    charts: Callable[[], list[Chart]] | None = None
    """`charts` gives the table's metrics along its steps, layers or groups."""
    plotted: bool = False
    """`plotted` says whether `plot` asked for the charts in place of the table."""
    sides: Sides | None = None
    standalone: Callable[[str], str | None] | None = None
    """`standalone` makes a script of a statement that uses this one's names, or gives None if it cannot."""
    types: dict[str, type] = field(default_factory=dict)
    """`types` says what each column holds, where that is known. It matters for a column with no values."""

    @property
    def passed(self) -> bool | None:
        return self.gate.passed if self.gate else None

    @property
    def n_rows(self) -> int:
        return len(next(iter(self.table.values()), ()))

    def rows(self) -> list[dict[str, Any]]:
        columns = list(self.table)
        return [dict(zip(columns, values)) for values in zip(*self.table.values())]
