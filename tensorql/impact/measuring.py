"""Every batch goes through every form before the next is taken, so that no batch need be kept."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.impact.batches import Batches
from tensorql.impact.blend import Blend, floats_of
from tensorql.impact.budget import Choice
from tensorql.impact.forms import Form
from tensorql.impact.measures import Loss, Measure, measure_of
from tensorql.impact.rescaling import without_rescaling
from tensorql.impact.shares import Shares, changed_weights, total_of
from tensorql.impact.tally import MOST_GAP, Tally
from tensorql.locate.runs import noting
from tensorql.locate.tape import Tape
from tensorql.runtimes.runtime import Arguments


@dataclass
class Measuring:
    model: Any
    blend: Blend
    batches: Batches
    loss: Loss
    progress: Callable[[str, int, int], None]
    measure_name: str = ""

    def shares(self, forms: Sequence[Form], tape: Tape) -> list[Shares]:
        names = list(dict.fromkeys(name for form in forms for name in changed_weights(form)))
        found = [Shares(form, names) for form in forms]
        with noting("measuring the shares"):
            for batch, measure in self._measures("measuring the shares"):
                for shares in found:
                    if not shares.n_batches:
                        shares.form.unscaled = self._unscaled(shares.form, batch, measure, tape)
                    shares.add(self.blend, batch, measure)
        return found

    def total(self, forms: Sequence[Form], choice: Choice) -> Tally:
        weights = {name: forms[number].weights[name] for name, number in choice.forms.items()}
        mixed = {name: weight.values for name, weight in weights.items() if weight.rel_l2}
        tally = Tally([])
        for batch, measure in self._measures("measuring the choice"):
            tally.add({}, total_of(self.blend, mixed, batch, measure, "the choice"), measure.weight)
        return tally

    def _measures(self, activity: str) -> Iterator[tuple[Arguments, Measure]]:
        count = self.batches.count
        n_done = 0
        for batch in self.batches:
            self.progress(activity, n_done, max(count or 0, n_done + 1))
            measure = self._measure({}, batch)
            self.measure_name = measure.name
            if measure.weight != 0:
                n_done += 1
                yield batch, measure
        if not n_done:
            raise TensorQLError(
                "there is nothing to measure: no batch gives an output other than padding or zeros"
            )

    def _measure(self, weights: Mapping[str, Tensor], batch: Arguments) -> Measure:
        self.blend.load(weights)
        return measure_of(self.loss, self.blend.output(batch), batch, self.model)

    def _unscaled(self, form: Form, batch: Arguments, measure: Measure, tape: Tape) -> dict[str, Tensor]:
        """Return weights without rescaled channels, if the output shows that those had no effect."""
        if not (unscaled := without_rescaling(form, floats_of(self.model), tape)):
            return {}
        weights = changed_weights(form)
        # The two outputs themselves are compared, since a loss of the user's could be equal by chance.
        loss = None if callable(self.loss) else self.loss
        self.blend.load(weights)
        of_form = measure_of(loss, self.blend.output(batch), batch, self.model)
        apart, whole = (
            total_of(self.blend, each, batch, of_form, form.label) for each in (weights | unscaled, {})
        )
        return unscaled if apart <= MOST_GAP * whole else {}
