"""What `why` finds is a list of typed notes for each tensor. `output/notes.py` puts them into words."""

from __future__ import annotations

from enum import Enum, auto
from typing import Literal

from tensorql.core.boxes import Shape
from tensorql.core.records import dataclass

Side = Literal["ref", "act"]


class Note:
    """A `Note` is one fact about a pair of tensors."""


class Remark(Note, Enum):
    """A `Remark` is a note that needs no data."""

    TRANSPOSED = auto()
    VALUES_DIFFER = auto()
    ROUNDING_REMAINS = auto()
    NOISE_REMAINS = auto()
    MORE_REMAINS = auto()
    MATCHES_AS_IT_STANDS = auto()
    INPUTS_DIFFER = auto()
    NOT_UPDATED = auto()
    ZEROED = auto()
    STILL_DIFFERS = auto()
    NOT_COMPARED = auto()
    LEFT_OUT = auto()
    ADDED = auto()
    ALONE = auto()
    KIN_ARE_THERE = auto()
    PATTERN_DROPPED = auto()
    NUMBER_CHANGED = auto()


@dataclass(frozen=True)
class Finding:
    cause: str
    notes: tuple[Note, ...]
    shared: tuple[Note, ...] = ()
    """`shared` holds the notes that the rest of its pattern may have too."""
    fix: str | None = None
    residual: float | None = None
    remains: float | None = None
    """`remains` is the `rel_l2` after whatever was done to it, also where that is no fix."""
    symptom: str | None = None
    """Where `cause` only says which tensor it is, `symptom` is the cause of its error."""
    is_exception: bool = False
    is_outlier: bool = False
    is_explained: bool = False
    """`is_explained` says that a verified convention leaves nothing but noise."""
    is_doubtful: bool = False
    """`is_doubtful` says that a gate must not take that convention as an excuse."""
    needs_steps: bool = False
    """`needs_steps` says that it differs by more than precision until some steps are applied."""


# What moved the values


@dataclass(frozen=True)
class AxisOrder(Note):
    """The reference's axes are in this order in the actual."""

    order: tuple[int, ...]


@dataclass(frozen=True)
class Reshaped(Note):
    shape: Shape
    wanted: Shape


@dataclass(frozen=True)
class StoredAs(Note):
    """The reference's axes were put in this order, and the result was given this shape."""

    order: tuple[int, ...]
    shape: Shape


@dataclass(frozen=True)
class ReadAs(Note):
    """The reference's memory was given this shape, and the axes were then put in this order."""

    shape: Shape
    order: tuple[int, ...]


@dataclass(frozen=True)
class Mirrored(Note):
    axes: tuple[int, ...]
    order: tuple[int, ...] | None


@dataclass(frozen=True)
class HalvesSwapped(Note):
    axis: int


@dataclass(frozen=True)
class Padded(Note):
    """`extras` holds an axis, and how many more one side has at its front and at its end."""

    extras: tuple[tuple[int, int, int], ...]
    subscript: str
    on_reference: bool


@dataclass(frozen=True)
class Rotary(Note):
    heads: int
    size: int
    axis: int
    is_interleaved: bool
    could_be_attention: bool = True


@dataclass(frozen=True)
class RowsMoved(Note):
    count: int
    size: int
    axis: int


@dataclass(frozen=True)
class KeyOrder(Note):
    """The rows of a key are in another order. `follows` is None for the key itself."""

    key: str
    follows: bool | None


@dataclass(frozen=True)
class Shifted(Note):
    """A positive distance is towards the front."""

    axis: int
    distance: int


# What changed the values


@dataclass(frozen=True)
class Affine(Note):
    """The actual is the reference times `scale`, plus `offset`."""

    scale: float = 1.0
    offset: float = 0.0
    divisor: float | None = None
    """`divisor` is one over `scale`, where that is the rounder number."""


@dataclass(frozen=True)
class Rounded(Note):
    """`is_all` says that nothing else differs."""

    dtype: str
    is_all: bool


@dataclass(frozen=True)
class Mapped(Note):
    expression: str
    of_reference: bool


@dataclass(frozen=True)
class FactorsFrom(Note):
    """A tensor supplies a factor for each index of an axis."""

    name: str
    side: Side
    form: Literal["times", "divided by", "times one plus"]
    axis: int


@dataclass(frozen=True)
class FoldedNorm(Note):
    norm: str
    is_weight: bool


@dataclass(frozen=True)
class InUpdate(Note):
    """The note holds for the change from a base model."""

    note: Note


# Where the tensor is


@dataclass(frozen=True)
class Elsewhere(Note):
    name: str
    side: Side


@dataclass(frozen=True)
class Part(Note):
    """A `Part` is a slice of a stack, or else a range in each of some groups."""

    axis: int
    start: int
    stop: int | None = None
    groups: int = 1


@dataclass(frozen=True)
class PartOf(Note):
    """The innermost part comes first."""

    whole: str
    parts: tuple[Part, ...]
    is_proven: bool = True


@dataclass(frozen=True)
class InParts(Note):
    axis: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class Holds(Note):
    """A tensor of the actual holds these of the reference, or is a part of one."""

    names: tuple[str, ...]
    is_part: bool
    is_proven: bool


@dataclass(frozen=True)
class CopyOf(Note):
    """`lacking` is the side that does not store the copy."""

    name: str
    lacking: Side
    is_transposed: bool = False


@dataclass(frozen=True)
class Untied(Note):
    """The reference holds the same values under this name too, and the actual does not."""

    name: str


@dataclass(frozen=True)
class FoldedInto(Note):
    name: str


@dataclass(frozen=True)
class Quantised(Note):
    """`packed` is the side that `dequantize` must be applied to, if any."""

    storage: str
    packed: Side | None = None


@dataclass(frozen=True)
class PartOfQuantised(Note):
    name: str


@dataclass(frozen=True)
class OneSided(Note):
    lacking: Side


# What is left


@dataclass(frozen=True)
class Rival(Note):
    """Other repairs fit as well. `causes` is empty if they have the same ones."""

    causes: tuple[str, ...]


@dataclass(frozen=True)
class After(Note):
    """What follows describes the actual after this expression."""

    expression: str


@dataclass(frozen=True)
class Remainder(Note):
    rel_l2: float
    is_quantisation: bool = False


@dataclass(frozen=True)
class OtherShape(Note):
    shape: Shape
    wanted: Shape


@dataclass(frozen=True)
class OneValue(Note):
    value: float
    wanted: float


@dataclass(frozen=True)
class Constant(Note):
    value: complex


@dataclass(frozen=True)
class Overflow(Note):
    count: int
    limit: float
    dtype: str


@dataclass(frozen=True)
class Inherited(Note):
    name: str
    is_near_tie: bool = False


@dataclass(frozen=True)
class Born(Note):
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class NearTie(Note):
    """`position` is the first token that differs, where the indices are a sequence."""

    scores: str
    position: int | None = None


@dataclass(frozen=True)
class Span(Note):
    """A `Span` is a set of indices along one axis."""

    axis: int
    size: int
    count: int
    form: Literal["listed", "range", "border", "periodic", "scattered"]
    indices: tuple[int, ...] = ()
    """`indices` has all if they are listed, a range's start and stop, or those of the first period."""
    period: int = 0


@dataclass(frozen=True)
class Place(Note):
    """A `Place` says where an error lies."""

    kind: Literal["nonfinite", "beyond", "worse"]
    count: int
    n_differ: int
    numel: int
    spans: tuple[Span, ...] = ()
    element: tuple[int, ...] | None = None
    contrast: float = 0.0
    """`contrast` is how many times as large the error is there as elsewhere, where both have some."""
    inside: Affine | None = None
    """`inside` is what the actual is in the first span. A scale of 0 says that it is zero."""


@dataclass(frozen=True)
class Factors(Note):
    """Each index of an axis, or each run of `width` values, has a factor or an offset of its own."""

    axis: int | None
    width: int
    is_row: bool
    scales: tuple[float, float] | None
    offsets: tuple[float, float] | None
    rel_l2: float


@dataclass(frozen=True)
class Temperature(Note):
    """The logits of the sharper side are the other's times a factor from `least` to `most`."""

    sharper: Side
    least: float
    most: float
    n_tokens: int | None = None
    """`n_tokens` counts the sampled tokens that bound the factor. Whole rows give it, and have None."""


@dataclass(frozen=True)
class Signs(Note):
    axis: int
    count: int
    size: int


@dataclass(frozen=True)
class Counts(Note):
    """`n_differ` is None where it was not counted."""

    n_differ: int | None
    n_beyond: int
    numel: int


@dataclass(frozen=True)
class OneSign(Note):
    mean: float


@dataclass(frozen=True)
class Growth(Note):
    axis: int
    first: float
    last: float


@dataclass(frozen=True)
class Levels(Note):
    bits: int


@dataclass(frozen=True)
class AsRounding(Note):
    dtype: str


@dataclass(frozen=True)
class PlainValue(Note):
    """`text` is the two values, or why a part was not read."""

    text: str


@dataclass(frozen=True)
class Setting(Note):
    """Each value is spelled as in a script."""

    value: str
    wanted: str


# Why it is an exception, or stands out


@dataclass(frozen=True)
class BreaksPattern(Note):
    expression: str | None


@dataclass(frozen=True)
class BreaksTarget(Note):
    """`needs` is what the target requires of this tensor."""

    architecture: str
    needs: tuple[Note, ...]
    name: str | None = None


@dataclass(frozen=True)
class ShouldBe(Note):
    place: Elsewhere | PartOf


@dataclass(frozen=True)
class AbovePeers(Note):
    typical: float
    is_outlier: bool = False


@dataclass(frozen=True)
class AboveKnownGood(Note):
    rel_l2: float


@dataclass(frozen=True)
class AboveCost(Note):
    storage: str
    rel_l2: float
