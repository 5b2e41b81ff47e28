"""The steps of two runs are paired by their values, whatever their names, layouts and granularity.

Steps that agree to within rounding pair at once. After a fault none do, and the nearest step may be the wrong
one, such as a product before its bias is added. So there each pair is a guess, which the next run replays.
A guess stands if its steps then agree. Where the error starts they never will, so there, and only there, it
stands if a step that it feeds agrees.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field

import numpy as np

from tensorql.core.boxes import Shape, long_sizes
from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.locate.axis_order import AxisOrder
from tensorql.locate.first_suspects import FirstSuspects
from tensorql.locate.likeness import Likeness
from tensorql.locate.step_pairs import StepPair, for_replay
from tensorql.locate.trace_samples import best_layout, sample_steps
from tensorql.trace.graph import TraceGraph

_MAX_RUNS = 24
_LEAST_CLOSE = 1e-4
_CLOSE_IN_EPSILONS = 3
_COMMON = 0.1
"""A type that this share of a run's floats have sets its precision."""
_FAR_NEARER = 0.25


@dataclass
class _Guess:
    pair: StepPair
    theirs: int
    is_first: bool = False
    """`is_first` says that the error may start here, since all that feeds it is settled."""
    is_nearest: bool = False


@dataclass
class StepSearch:
    """Steps are numbers in `graphs`, which has the reference's and then the port's."""

    reference: Snapshot
    port: Snapshot
    graphs: tuple[TraceGraph, TraceGraph]
    run_port: Callable[[Snapshot], Snapshot]
    results: Mapping[str, str]
    """`results` gives the port's name for each result of the reference. Their values do not decide that."""
    reserved: Sequence[set[str]]
    """`reserved` holds the names of all the results of each side."""
    trusts_names: bool = False
    _partners: dict[int, int] = field(default_factory=dict)
    _pairs: dict[int, StepPair] = field(default_factory=dict)
    _cleared: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))
    """These steps fed a pair which agreed, and so are sound even if they have no counterpart."""
    _guessed: set[int] = field(default_factory=set)
    _unreplayed: dict[int, Array] = field(default_factory=dict)
    """This holds how far off all steps were before the first try for each."""
    _fallbacks: dict[int, tuple[float, _Guess]] = field(default_factory=dict)
    """No guess is proven if the next steps are faulty too. Then the one that left the least error stands."""
    _tried: set[tuple[int, int]] = field(default_factory=set)

    def pairs(self) -> list[StepPair]:
        ours, theirs = self.graphs
        self._outputs = [
            [graph.index[name] for name in names if name in graph.index]
            for graph, names in zip(self.graphs, self.reserved)
        ]
        outputs = {ours.index[name]: theirs.index[partner] for name, partner in self.results.items()}
        samples = sample_steps(self.reference, ours.names, set(theirs.sizes))
        close = max(
            _LEAST_CLOSE, _CLOSE_IN_EPSILONS * max(map(_epsilon, (self.reference.catalog, self.port.catalog)))
        )

        def run(pairs: list[StepPair]) -> Likeness:
            trace = (
                self.run_port(for_replay(self.reference, self.port.catalog, pairs)) if pairs else self.port
            )
            return Likeness(samples, sample_steps(trace, theirs.names, set(ours.sizes)), close)

        seen = run([])
        self._common_layouts = _common_layouts(seen, seen.mutual({}, self._outputs))
        guesses: dict[int, _Guess] = {}
        for n_runs in range(_MAX_RUNS):
            replayed = self._partners | {step: guess.theirs for step, guess in guesses.items()}
            named = not n_runs and self._pair_by_name(seen)
            refuted = self._learn(seen, guesses, replayed, outputs)
            guesses = {} if named else self._next_guesses(seen, outputs, refuted)
            if not (guesses or refuted or named) or n_runs + 1 == _MAX_RUNS:
                break
            seen = run([*self._pairs.values(), *(guess.pair for guess in guesses.values())])
        for step, (_, guess) in self._fallbacks.items():
            if step not in self._partners and step not in self._cleared[0]:
                self._settle(step, guess.theirs, guess.pair)
        for step, partner in seen.copies(self._partners, self._outputs).items():
            self._settle(step, partner, self._pair(seen, step, partner))
        return list(self._pairs.values())

    def _pair_by_name(self, seen: Likeness) -> bool:
        """Names count for nothing if the values of some step show that its name means another step."""
        ours, theirs = self.graphs
        by_name = {step: theirs.index[name] for step, name in enumerate(ours.names) if name in theirs.index}
        self.trusts_names = not any(
            seen.table[step, partner] + seen.close < _FAR_NEARER * seen.table[step, by_name[step]]
            and not any(by_name.get(equal) in seen.equals[1][partner] for equal in seen.equals[0][step])
            for step, partner in seen.mutual({}, self._outputs).items()
            if step in by_name
        )
        for step, partner in by_name.items() if self.trusts_names else ():
            same_shape = long_sizes(ours.shapes[step]) == long_sizes(theirs.shapes[partner])
            if step not in self._outputs[0] and same_shape:
                self._settle(step, partner, StepPair(ours.names[step], theirs.names[partner]))
        return any(seen.close < seen.table[pair] < np.inf for pair in self._partners.items())

    def _learn(
        self,
        seen: Likeness,
        guesses: dict[int, _Guess],
        replayed: dict[int, int],
        outputs: dict[int, int],
    ) -> dict[int, _Guess]:
        """Settle what this run proves, and give the guesses that it does not."""
        pairs = replayed | self._partners
        for step, partner in seen.mutual(pairs, self._outputs).items():
            if seen.table[step, partner] <= seen.close:
                self._settle(step, partner, self._pair(seen, step, partner))
        pairs |= self._partners | outputs
        agreeing = {step: other for step, other in pairs.items() if seen.table[step, other] <= seen.close}
        sound = [
            graph.upstream(steps, set(stops)) if self._has_say(side) else set(range(len(graph)))
            for side, (graph, steps, stops) in enumerate(zip(self.graphs, _sides(agreeing), _sides(replayed)))
        ]
        for side, graph in enumerate(self.graphs):
            self._cleared[side].update(sound[side] - set(_sides(replayed)[side]) if graph.is_known else ())
        refuted = {}
        # Guesses further on bring the next steps nearer too, which proves nothing of an unlikely first one.
        far_nearer = _FAR_NEARER if all(guess.is_first for guess in guesses.values()) else 0
        for step, guess in guesses.items():
            is_proven = step in agreeing or (guess.is_first and step in sound[0] and guess.theirs in sound[1])
            if is_proven or self._partners.get(step) == guess.theirs:
                self._settle(step, guess.theirs, guess.pair)
                continue
            refuted[step] = guess
            left = self._error_left(step, seen, pairs) if guess.is_first else np.inf
            best, _ = self._fallbacks.get(step, (np.inf, None))
            if left < min(best, 1 if guess.is_nearest else far_nearer):
                self._fallbacks[step] = left, guess
        return refuted

    def _has_say(self, side: int) -> bool:
        """Execution order stands in for what feeds what only where neither side records that."""
        return self.graphs[side].is_known or not self.graphs[1 - side].is_known

    def _error_left(self, step: int, seen: Likeness, pairs: dict[int, int]) -> float:
        """Return the share of their distance that the next steps keep, now that this one is replayed."""
        following = self.graphs[0].downstream([step], pairs) - (set(seen.equals[0][step]) - set(pairs))
        now, then = (gaps[list(following)] for gaps in (_gaps(seen, pairs), self._unreplayed[step]))
        known = np.isfinite(now) & np.isfinite(then)
        ratios = (now[known] + seen.close) / (then[known] + seen.close)
        return float(np.exp(np.log(ratios).mean())) if len(ratios) else 1.0

    def _next_guesses(
        self, seen: Likeness, outputs: dict[int, int], refuted: dict[int, _Guess]
    ) -> dict[int, _Guess]:
        suspects = self._suspects(seen, outputs)
        mutual = {
            step: partner
            for step, partner in seen.mutual(self._partners, self._outputs).items()
            if step in suspects[0] and partner in suspects[1]
        }
        guesses: dict[int, _Guess] = {}
        taken: set[int] = set()
        # A wrong guess spoils the steps after it, and a guess that was made too early may have been wrong.
        spoiled = self.graphs[0].downstream(refuted, self._partners)
        spoiled.update(step for step, guess in refuted.items() if not guess.is_first)
        gaps = _gaps(seen, self._partners | outputs)
        first = list(FirstSuspects(self.graphs, seen, self._partners, mutual, self._tried).pairs(suspects))
        for step in self._fallbacks.keys() - dict(first).keys() - spoiled - refuted.keys():
            _, guess = self._fallbacks.pop(step)
            if step in suspects[0]:
                self._settle(step, guess.theirs, guess.pair)
                guesses[step] = guess  # What follows it needs a run with it.
                spoiled |= self.graphs[0].downstream([step], self._partners)
        for step, partner in first:
            if step not in guesses and partner not in taken and step not in spoiled:
                guesses[step] = _Guess(
                    self._pair(seen, step, partner), partner, True, mutual.get(step) == partner
                )
                self._unreplayed.setdefault(step, gaps)
                taken.add(partner)
                self._tried.add((step, partner))
        for step, partner in mutual.items():
            if step not in guesses and step not in self._guessed and partner not in taken:
                guesses[step] = _Guess(self._pair(seen, step, partner), partner)
        self._guessed.update(guesses)
        return guesses

    def _suspects(self, seen: Likeness, outputs: dict[int, int]) -> list[set[int]]:
        """Return each side's unpaired steps in which the error of a pair that differs may be born."""
        pairs = self._partners | outputs
        differing = {}
        for step, other in pairs.items():
            distance = seen.table[step, other]
            if seen.close < distance and (step in outputs or distance < np.inf):
                differing[step] = other
        suspects = []
        for side, (graph, steps, paired) in enumerate(zip(self.graphs, _sides(differing), _sides(pairs))):
            stops = set(paired)
            reached = graph.upstream(steps, stops if graph.is_known else ())
            found = reached - stops - self._cleared[side] - set(self._outputs[side])
            computed = (step for step in found if not graph.names[step].startswith("input:"))
            suspects.append({step for step in computed if seen.samples[side][step]})
        return suspects

    def _pair(self, seen: Likeness, step: int, partner: int) -> StepPair:
        ours, theirs = self.graphs
        sample = seen.samples[0][step]
        other = seen.samples[1][partner]
        assert sample and other
        first, *later = seen.equals[1][partner]
        form = theirs.ops[partner], theirs.shapes[partner]
        repeats = [equal for equal in later if (theirs.ops[equal], theirs.shapes[equal]) == form]
        is_own = first == partner and partner not in self._partners.values()
        if not is_own or seen.table[step, partner] <= seen.close or not theirs.is_known:
            repeats = []
        names = tuple(theirs.names[equal] for equal in repeats if equal not in self._outputs[1])
        usual = {
            self._pairs[paired].layout or AxisOrder()
            for paired, its in self._partners.items()
            if (ours.shapes[paired], theirs.shapes[its]) == (sample.shape, other.shape)
        }
        if not usual:
            common = self._common_layouts.get((sample.shape, other.shape), AxisOrder())
            usual = {self._inherited_layout(seen, partner) or common}
        return StepPair(ours.names[step], theirs.names[partner], best_layout(sample, other, usual), names)

    def _inherited_layout(self, seen: Likeness, partner: int) -> AxisOrder | None:
        """Return the order of axes into which the port has put what feeds this step, if it is another."""
        theirs = self.graphs[1]
        for earlier in sorted(theirs.upstream([partner], set(self._partners.values())), reverse=True):
            nearest = int(seen.table[:, earlier].argmin())
            sample = seen.samples[0][nearest]
            other = seen.samples[1][earlier]
            if sample and other and seen.table[nearest, earlier] <= seen.close:
                layout = best_layout(sample, other)
                return None if layout == AxisOrder() else layout
        return None

    def _settle(self, step: int, partner: int, pair: StepPair) -> None:
        self._partners[step] = partner
        self._pairs[step] = pair


def _common_layouts(seen: Likeness, nearest: dict[int, int]) -> dict[tuple[Shape, Shape], AxisOrder]:
    """Return the layout in which steps of two shapes are most often nearest.

    A step whose own values are unrelated shows no layout, and most likely has that one.
    """
    counts: dict[tuple[Shape, Shape], Counter[AxisOrder]] = {}
    for step, partner in nearest.items():
        ours = seen.samples[0][step]
        theirs = seen.samples[1][partner]
        assert ours and theirs
        counts.setdefault((ours.shape, theirs.shape), Counter())[best_layout(ours, theirs)] += 1
    return {shapes: layouts.most_common(1)[0][0] for shapes, layouts in counts.items()}


def _gaps(seen: Likeness, pairs: dict[int, int]) -> Array:
    """Return the distance from each step of the reference to its partner, or else to its nearest step."""
    gaps: Array = seen.table.min(1)
    gaps[list(pairs)] = seen.table[_sides(pairs)]
    return gaps


def _sides(pairs: dict[int, int]) -> tuple[list[int], list[int]]:
    return list(pairs), list(pairs.values())


def _epsilon(catalog: Catalog) -> float:
    epsilons = np.sort(catalog.by_dtype(lambda dtype: dtype.epsilon))
    floats = epsilons[epsilons > 0]
    return float(floats[-1 - int(_COMMON * len(floats))]) if len(floats) else 0.0
