"""Two runs are aligned by token: their passes are joined, and cut down to the tokens that both have."""

from __future__ import annotations

import re
from dataclasses import field
from functools import cached_property
from math import prod

import numpy as np

from tensorql.core.boxes import BLOCK, Shape, tile_shape, tiles
from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.core.units import counted
from tensorql.names.roles import is_model_input
from tensorql.trace.graph import TraceGraph
from tensorql.trace.parts import as_reals, difference, magnitudes
from tensorql.trace.precision import GROSS_ERROR
from tensorql.trace.tokens.axes import TokenAxes, possible_axes, viewed_shape
from tensorql.trace.tokens.layout import Rows, StepTokens, TokenLayout, steps_of
from tensorql.trace.tokens.matching import TokenPairs, paired_tokens
from tensorql.trace.tokens.passes import Passes, embedding_rows, first_call, passes_of
from tensorql.views.operations.reshape import reshaped

_ROTARY = re.compile(r"rotary|(?<![a-z])rope|:query$|:key$", re.IGNORECASE)
_Shapes = tuple[tuple[int, Shape], ...]
"""`_Shapes` holds a step's shape in each pass."""


def aligned_by_token(
    reference: Snapshot, actual: Snapshot, n_tokens: int | None = None
) -> TokenAlignment | None:
    """Return None unless the runs hold the same tokens in other places.

    With `n_tokens`, that many from the start of the reference are aligned, wherever the actual has them.
    """
    traces = reference, actual
    # A model may be given vectors. But code around it may take them whole, and only then cut them up.
    given, computed = (
        [embedding_rows(trace.catalog, is_input) for trace in traces] for is_input in (True, False)
    )
    return _aligned_at(traces, given, n_tokens) or (
        None if given == computed else _aligned_at(traces, computed, n_tokens)
    )


def _aligned_at(
    traces: tuple[Snapshot, Snapshot], rows: list[list[int]], n_tokens: int | None
) -> TokenAlignment | None:
    if not all(rows):
        return None
    firsts = [(trace.catalog.name[own[0]], trace.catalog.shape[own[0]]) for trace, own in zip(traces, rows)]
    if len({(first_call(name), shape[-1]) for name, shape in firsts}) > 1:
        return None
    shapes = [
        [(1, *shape[:-1])[-2:] for shape in trace.catalog.shape[own]] for trace, own in zip(traces, rows)
    ]
    # Runs whose passes have the same shapes line up as they are, even if one of them ends early.
    has_same_shapes = all(ours == theirs for ours, theirs in zip(*shapes))
    if has_same_shapes and n_tokens is None and max(map(len, shapes)) > 1:
        return None
    ours, theirs = (passes_of(trace, own) for trace, own in zip(traces, rows))
    has_ids = all(each.ids is not None for side in (ours, theirs) for each in side.passes)
    is_readable = all(trace.catalog.readable[own].all() for trace, own in zip(traces, rows))
    if not has_ids and (has_same_shapes or not is_readable):
        return None
    pairs = paired_tokens(ours if n_tokens is None else ours.up_to(n_tokens), theirs)
    if pairs is None:
        return None
    # Other tokens in the same shape are a difference, unless padding has merely moved them all.
    have_moved = ours.n_real == theirs.n_real == len(pairs.positions) and not np.array_equal(*pairs.places)
    if has_same_shapes and n_tokens is None and not have_moved:
        return None
    return TokenAlignment(traces, (ours, theirs), pairs)


@dataclass(eq=False)
class TokenAlignment:
    traces: tuple[Snapshot, Snapshot]
    passes: tuple[Passes, Passes]
    pairs: TokenPairs
    steps: dict[str, StepTokens] = field(init=False, default_factory=dict)
    """`steps` holds those that line up, by the name that each has within a pass."""
    of_layout: set[str] = field(init=False, default_factory=set)
    """`of_layout` names the steps that only say where the tokens lie, as masks do, and so may differ."""
    whole: set[str] = field(init=False, default_factory=set)
    """`whole` names those that have no axis of tokens, and are compared as they are."""
    unfit: set[str] = field(init=False, default_factory=set)
    """`unfit` names those that both sides have but that do not line up, such as attention's weights."""
    _known: dict[tuple[_Shapes, ...], list[StepTokens]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        grouped = [steps_of(trace, passes) for trace, passes in zip(self.traces, self.passes)]
        is_shifted = self.pairs.shift is not None
        for trace, steps in zip(self.traces, grouped):
            self.of_layout |= {
                name
                for name, rows in steps.items()
                if _is_of_layout(trace.catalog, rows[min(rows)], is_shifted)
            }
        for name in (name for name in grouped[0] if name in grouped[1] and name not in self.of_layout):
            rows = grouped[0][name], grouped[1][name]
            if min(*rows[0], *rows[1]) >= 0 and (tokens := self._tokens(*rows)):
                self.steps[name] = tokens
            else:
                (self.whole if self._is_whole(*rows) else self.unfit).add(name)

    def layout(self, side: int) -> TokenLayout:
        return TokenLayout(side, self.passes[side], self.steps.get)

    def _is_whole(self, *rows: Rows) -> bool:
        """Tell whether a step with no axis of tokens must be the same on both sides."""
        catalog = self.traces[0].catalog
        number, ours = next(iter(rows[0].items()))
        shape = catalog.shape[ours]
        batch = self.passes[0].passes[max(number, 0)].shape
        if any(
            trace.catalog.shape[row] != shape for trace, own in zip(self.traces, rows) for row in own.values()
        ):
            return False
        is_once = rows[0].keys() == rows[1].keys() if number < 0 else all(len(own) == 1 for own in rows)
        if catalog.column("kind")[ours] in ("param", "constant"):
            return is_once
        if number >= 0 and catalog.name[ours] not in self._following and shape.count(batch[1]) < 2:
            return True  # It is an encoder's, which is the same in each pass.
        # A loss, or a parameter's gradient, is of all tokens.
        is_complete = all(passes.n_real == len(self.pairs.positions) for passes in self.passes)
        return is_once and is_complete and not (number >= 0 and possible_axes(shape, batch))

    @cached_property
    def _following(self) -> set[str]:
        """Name the reference's steps that the tokens reach. A table of positions is not among them."""
        graph = TraceGraph(self.traces[0].catalog)
        embedding = self.passes[0].embedding
        starts = [step for step, name in enumerate(graph.names) if first_call(name) == embedding]
        return {graph.names[step] for step in (*starts, *graph.downstream(starts, ()))}

    def _tokens(self, *rows: Rows) -> StepTokens | None:
        shapes = tuple(
            tuple((number, trace.catalog.shape[row]) for number, row in own.items())
            for trace, own in zip(self.traces, rows)
        )
        if shapes not in self._known:
            self._known[shapes] = self._possible(shapes)
        possible = self._known[shapes]
        if len(possible) < 2:
            return next(iter(possible), None)
        # Two axes are as long as the sequence. The values tell which one counts the tokens, if either does.
        errors = [self._error(tokens, rows) for tokens in possible]
        is_square = len(self.traces[0].catalog.shape[min(rows[0].values())]) > 3
        return None if is_square and min(errors) > GROSS_ERROR else possible[int(np.argmin(errors))]

    def _possible(self, shapes: tuple[_Shapes, ...]) -> list[StepTokens]:
        """Only a pass of several tokens can show which axis counts them."""
        batches = [
            (shape, passes.passes[number].shape)
            for passes, own in zip(self.passes, shapes)
            for number, shape in own
        ]
        telling = [(shape, batch) for shape, batch in batches if batch[1] > 1] or batches
        candidates = dict.fromkeys(axes for shape, batch in telling for axes in possible_axes(shape, batch))
        if all(
            len(shape) == 3 and shape[1] == 1 for shape, _ in batches
        ):  # Each has its last token's logits.
            candidates = {TokenAxes.of((), batches[0][0][2:]): None}
        fitting = [axes for axes in candidates if all(viewed_shape(axes, *each) for each in batches)]
        found = (self._with_axes(axes, shapes) for axes in fitting if axes.n_before and axes.n_after)
        return [tokens for tokens in found if len(tokens.pairs)]

    def _with_axes(self, axes: TokenAxes, shapes: tuple[_Shapes, ...]) -> StepTokens:
        places = []
        for passes, own, of_batch in zip(self.passes, shapes, self.pairs.places):
            # For each pass, this has the step's last row and the first column that it holds.
            limits = np.full((len(passes.passes), 2), np.iinfo(np.int32).max)
            for number, shape in own:
                batch = passes.passes[number].shape
                n_rows, _, n_tokens, _ = viewed_shape(axes, shape, batch) or ()
                limits[number] = n_rows - 1, batch[1] - n_tokens
            numbers, rows, columns = of_batch.T
            places.append(
                np.stack([numbers, np.minimum(rows, limits[numbers, 0]), columns - limits[numbers, 1]], 1)
            )
        pairs = np.flatnonzero((places[0][:, 2] >= 0) & (places[1][:, 2] >= 0))
        batch = self.passes[0].passes[0].shape
        is_whole = len(self.passes[0].passes) == 1 and len(pairs) == prod(batch)
        return StepTokens(
            axes, pairs, batch if is_whole else (1, len(pairs)), (places[0][pairs], places[1][pairs])
        )

    def _error(self, tokens: StepTokens, rows: tuple[Rows, ...]) -> float:
        ours, theirs = (
            tokens.joined(side, self.passes[side], {number: trace.tensor(row) for number, row in own.items()})
            for side, (trace, own) in enumerate(zip(self.traces, rows))
        )
        if not ours or not theirs or isinstance(ours, Undecodable) or isinstance(theirs, Undecodable):
            return np.inf
        return float(np.mean(_token_errors(tokens, ours, theirs)))

    def wrong_pairs(self, name: str, ours: Tensor, theirs: Tensor, noise: float) -> Array:
        """List the pairs of tokens at which a joined step is off by more than this share."""
        tokens = self.steps.get(name)
        if tokens is None or not ours.shape == theirs.shape == tokens.shape:
            return np.zeros(0, int)
        errors = _token_errors(tokens, ours, theirs)
        largest = errors[np.isfinite(errors)].max(initial=0)
        return tokens.pairs[~(errors <= min(noise, largest / 2))]

    def place_of(self, wrong: Array) -> str:
        """Say which positions these are, in the first sequence that has any."""
        sequences = self.pairs.sequences[wrong]
        positions = self.pairs.positions[wrong][sequences == sequences[0]]
        first, last = positions[[0, -1]].tolist()
        text = f"position {first:,}" if first == last else f"positions {first:,} to {last:,}"
        if len(positions) <= last - first:
            text = f"{len(positions):,} of the {text}"
        if self.pairs.sequences.any():
            n_more = len(set(sequences.tolist())) - 1
            text += f" of sequence {sequences[0]:,}" + (f", and in {n_more:,} more" if n_more else "")
        return f"at {text}"

    def misplacement(self, name: str, role: str) -> str | None:
        """Say what in the layout may explain an error at a step."""
        follows_tokens = name in self._following
        if not follows_tokens and (shift := self.pairs.shift):
            return f"positions start at {shift[1]:,}, not {shift[0]:,}"
        if follows_tokens and (count := self.pairs.n_in_front):
            return f"the {role} has {counted(count, 'more token')} in front, and no mask hides that"
        return None


def _is_of_layout(catalog: Catalog, row: int, is_shifted: bool) -> bool:
    """A rotary step turns by the position, and attention sees only how far apart two positions are."""
    name = catalog.name[row]
    is_input = catalog.column("kind")[row] == "input"
    is_float = catalog.dtype(row).inexact
    if is_input and (
        "mask" in name.rpartition(":")[2] or (is_model_input(name) and len(catalog.shape[row]) != 3)
    ):
        return True
    is_rotary = bool(_ROTARY.search(name) or _ROTARY.search(catalog.column("op")[row] or ""))
    return is_shifted and (is_rotary or "position_embeddings:" in name or (is_input and not is_float))


def _token_errors(tokens: StepTokens, ours: Tensor, theirs: Tensor) -> Array:
    """Return the rel_l2 of each token."""
    sums = np.zeros((2, *tokens.batch))
    viewed = [reshaped(tensor, tokens.viewed) for tensor in (ours, theirs)]
    with np.errstate(all="ignore"):
        for box in tiles(tokens.viewed, tile_shape(tokens.viewed, BLOCK)):
            reference, actual = (as_reals(each.read(box), each.dtype).astype(np.float64) for each in viewed)
            for total, values in zip(sums, (difference(actual, reference), magnitudes(reference))):
                total[box[0], box[2]] += np.square(values).sum(axis=(1, 3))
        return np.where(sums[0] == 0, 0, np.sqrt(sums[0] / sums[1])).reshape(-1)
