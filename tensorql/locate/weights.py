"""The weights are a proof of their own, since their rounding is a smooth error, as a bug's is.

Each is held to what its type or its scheme should cost. The finer side then borrows the other's values,
so that the steps are judged on their code alone.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import field

import numpy as np

from tensorql.connection import connect
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.locate.weight_pairs import Weight, WeightPair, WeightPairs
from tensorql.runtimes.runtime import Runtime
from tensorql.trace.parts import row_blocks
from tensorql.trace.precision import (
    EXACT,
    GROSS_ERROR,
    Precision,
    precision_of_values,
    resembling,
)

_SLACK = 2
"""A quantiser may do this much worse than rounding to nearest, as GPTQ does on purpose."""
_GROUP = 32
"""Schemes share a scale among at least this many neighbours."""
_SCALE_ROUNDING = 2.0**-7
"""A scheme's scales may be kept in bfloat16."""


@dataclass
class WeightProof:
    differing: list[WeightPair] = field(default_factory=list)
    """`differing` holds the parameters that are further apart than rounding explains."""
    wrong: list[WeightPair] = field(default_factory=list)
    """`wrong` holds those of them that no convention can excuse."""
    converted: list[WeightPair] = field(default_factory=list)
    """`converted` holds those that keep their shape, and agree only by a convention that may be a bug."""
    lacking: list[str] = field(default_factory=list)
    """`lacking` names the reference's parameters that have no pair."""
    undeclared: list[tuple[WeightPair, Precision]] = field(default_factory=list)
    """`undeclared` holds the weights that were rounded more coarsely than their type says."""
    schemes: dict[str, Precision] = field(default_factory=dict)
    """`schemes` gives the precision of each module that has a quantised weight."""
    borrowers: list[Runtime] = field(default_factory=list)
    unproven: dict[str, Precision] | None = None
    """`unproven` is set if some weights' rounding is left in the steps' errors. It has their schemes."""
    are_equal: bool = True


def prove_weights(
    found: WeightPairs | None, reference: Runtime | None, port: Runtime, declared: Precision
) -> WeightProof:
    """`found` is None if the weights of either side cannot be seen."""
    proof = WeightProof()
    if reference is None or found is None:
        proof.unproven = {}
        return proof
    proof.lacking = [weight.name for weight in found.only_ours if weight.is_parameter]
    proof.converted = [
        pair for pair in found.pairs if pair.convention and pair.theirs.tensor.shape == pair.of_port.shape
    ]
    rounded = []
    for pair, is_rounding in _differing(found.pairs):
        proof.are_equal = False
        precision = max(pair.ours.precision, pair.theirs.precision)
        if scheme := pair.ours.scheme or pair.theirs.scheme:
            proof.schemes[pair.module] = scheme
            is_rounding = _fits(pair, precision)
        elif not pair.is_exact:
            is_rounding = True  # Only `why` can judge it.
        elif not is_rounding and _differ_below_a_range(pair):
            is_rounding = True
        elif not is_rounding and (grid := _grid_of(pair)) and grid > precision and _fits(pair, grid):
            is_rounding = True
            if grid.epsilon > declared.epsilon:
                proof.undeclared.append((pair, grid))
        if is_rounding and not pair.is_exception:
            rounded.append(pair)
        elif pair.ours.is_parameter:  # A buffer may be a cache, whose old content is no fault.
            proof.differing.append(pair)
    proof.wrong = [pair for pair in proof.differing if pair.is_named or pair.is_exception]
    unpaired = [*found.only_ours, *found.only_theirs, *_lend(rounded, reference, port, proof)]
    if unpaired:
        proof.unproven = {weight.name: weight.scheme or EXACT for weight in unpaired}
    return proof


def _lend(pairs: list[WeightPair], reference: Runtime, port: Runtime, proof: WeightProof) -> list[Weight]:
    """Give each side the other's coarser weights, and return those that it could not take."""
    to_port = [pair for pair in pairs if pair.ours.precision > pair.theirs.precision]
    to_reference = [pair for pair in pairs if pair.ours.precision <= pair.theirs.precision]
    by_reference = reference.borrow({pair.ours.name: pair.of_port for pair in to_reference})
    by_port = port.borrow({pair.theirs.name: pair.ours.tensor for pair in to_port if pair.has_one_layout})
    proof.borrowers = [side for side, names in ((reference, by_reference), (port, by_port)) if names]
    left = [pair.theirs for pair in to_reference if pair.ours.name not in by_reference]
    return [*left, *(pair.ours for pair in to_port if pair.theirs.name not in by_port)]


def _differing(pairs: list[WeightPair]) -> Iterator[tuple[WeightPair, bool]]:
    """Yield each pair that is not equal, and whether one is the other rounded to its type."""
    if not pairs:
        return
    by_name = {pair.ours.name: pair for pair in pairs}
    ref = {name: pair.ours.tensor for name, pair in by_name.items()}
    act = {name: pair.of_port for name, pair in by_name.items()}
    statement = "diff $ref $act with equal_nan = true having status != 'equal' select name"
    with connect(os.devnull) as db:
        # Counting steps of a type is slow, so the usual case of equal weights is settled without it.
        if all(pair.ours.precision == pair.theirs.precision for pair in pairs):
            names = [row["name"] for row in db.query(statement, ref=ref, act=act).rows]
            ref = {name: ref[name] for name in names}
            act = {name: act[name] for name in names}
        rows = db.query(f"{statement}, max_ulp", ref=ref, act=act).rows if ref else []
    for row in rows:
        yield by_name[row["name"]], row["max_ulp"] is not None and row["max_ulp"] <= 1


def _differ_below_a_range(pair: WeightPair) -> bool:
    """float16 has finer steps than bfloat16, but not among its smallest values."""
    types = pair.ours.tensor.dtype, pair.of_port.dtype
    if types[0].min_exponent == types[1].min_exponent:
        return False
    for ours, theirs in zip(row_blocks(pair.ours.tensor), row_blocks(pair.of_port)):
        steps = (dtype.epsilon * np.maximum(np.abs(ours), 2.0**dtype.min_exponent) for dtype in types)
        if not (np.abs(theirs - ours) <= np.maximum(*steps)).all():
            return False
    return True


def _grid_of(pair: WeightPair) -> Precision | None:
    """Return the coarser type or codes whose values the port's weight holds, though its own type is finer."""
    ours = next(row_blocks(pair.ours.tensor))
    theirs = next(row_blocks(pair.of_port))
    size = float(np.linalg.norm(theirs - ours) / np.linalg.norm(ours))
    if not 0 < size < np.inf:
        return None
    narrower = precision_of_values(theirs.reshape(-1))
    if narrower and narrower > pair.theirs.precision:
        return narrower
    for grouped in ((ours, theirs), (ours.T, theirs.T)):
        if _has_levels(*grouped):
            return resembling(size)
    return None


def _has_levels(ours: Array, theirs: Array) -> bool:
    """Tell whether neighbours among the port's values keep to a few levels, as the reference's do not."""
    if ours.shape[1] < _GROUP:
        return False
    our_gaps, their_gaps = (np.diff(np.sort(values[:, :_GROUP])) for values in (ours, theirs))
    if np.count_nonzero(np.diff(np.sort(theirs))) < 0.75 * np.count_nonzero(np.diff(np.sort(ours))):
        return True
    our_least, their_least = (np.where(gaps > 0, gaps, np.inf).min(axis=1) for gaps in (our_gaps, their_gaps))
    errors = np.sqrt(np.square(theirs - ours)[:, :_GROUP].mean(axis=1))
    return bool(np.median(their_least / np.maximum(errors, 2 * our_least)) > 1)


def _fits(pair: WeightPair, precision: Precision) -> bool:
    """Tell whether the error is what this precision costs: in all, in each row and in each element.

    The bounds are those of one scale for the whole tensor, which is the coarsest that any scheme has.
    """
    largest = 0.0
    worst_element = 0.0
    worst_row = 0.0
    sums = np.zeros(3)
    for ours, theirs in zip(row_blocks(pair.ours.tensor), row_blocks(pair.of_port)):
        reference = ours.astype(np.float64)
        error = theirs - reference
        if not np.isfinite(error).all():
            return False
        largest = max(largest, np.abs(reference).max())
        worst_element = max(worst_element, np.abs(error).max())
        worst_row = max(worst_row, np.square(error).mean(axis=1).max() ** 0.5)
        sums += np.square(reference).sum(), np.square(error).sum(), (reference * error).sum()
    squares, squared_errors, products = sums
    numel = pair.ours.tensor.numel
    # A float's steps are widest at the top of its range. The steps of integer codes are all as wide.
    step = largest * (precision.floor if precision.n_levels else precision.epsilon)
    step += largest * _SCALE_ROUNDING * (precision.epsilon > _SCALE_ROUNDING)
    size = (squared_errors / squares) ** 0.5
    # Rounding is unrelated to the values, but for a shrinkage of its own square. A wrong scale is not.
    most_slope = _SLACK * size**2 + 6 * size / numel**0.5 + min(precision.epsilon, _SCALE_ROUNDING)
    is_small = size <= max(GROSS_ERROR, _SLACK * precision.floor)
    is_within_steps = worst_element <= _SLACK * step and worst_row <= _SLACK * step / 12**0.5
    return bool(is_small and is_within_steps and abs(products / squares) <= most_slope)
