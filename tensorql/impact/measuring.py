"""Every batch goes through every form before the next is taken, so that no batch need be kept."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.impact.batches import Batches, for_model
from tensorql.impact.blend import Blend, floats_of
from tensorql.impact.forms import Form
from tensorql.impact.measures import Loss, Measure, measure_of
from tensorql.impact.rescaling import by_layer, without_rescaling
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
    tape: Tape
    measure_name: str = ""

    def shares(self, forms: Sequence[Form]) -> list[Shares]:
        names = list(dict.fromkeys(name for form in forms for name in changed_weights(form)))
        found = [Shares(form, names) for form in forms]
        with noting("measuring the shares"):
            for batch, measure in self._measures("measuring the shares"):
                for shares in found:
                    if not shares.n_batches:
                        shares.form.unscaled = self._unscaled(shares.form, batch)
                    shares.add(self.blend, batch, measure)
        return found

    def total(self, form: Form) -> Tally:
        weights = changed_weights(form)
        tally = Tally([])
        for batch, measure in self._measures(f"measuring {form.label}"):
            tally.add({}, total_of(self.blend, weights, batch, measure, form.label), measure.weight)
        return tally

    def _measures(self, activity: str) -> Iterator[tuple[Arguments, Measure]]:
        count = self.batches.count
        n_done = 0
        for batch in self.batches:
            self.progress(activity, n_done, max(count or 0, n_done + 1))
            batch = for_model(batch, self.model)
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

    def _unscaled(self, form: Form, batch: Arguments) -> dict[str, Tensor]:
        """Return weights without rescaled channels, if the output shows that those had no effect."""
        if not (unscaled := without_rescaling(form, floats_of(self.model), self.tape)):
            return {}
        weights = changed_weights(form)
        # The two outputs themselves are compared, since a loss of the user's could be equal by chance.
        loss = None if callable(self.loss) else self.loss
        self.blend.load(weights)
        of_form = measure_of(loss, self.blend.output(batch), batch, self.model)
        allowed = MOST_GAP * total_of(self.blend, {}, batch, of_form, form.label)
        harmless: dict[str, Tensor] = {}
        # A layer whose factors do not cancel keeps them, and is found by halving.
        waiting = [by_layer(unscaled)]
        while waiting:
            layers = waiting.pop()
            tried = harmless | {name: unscaled[name] for layer in layers for name in layer}
            if total_of(self.blend, weights | tried, batch, of_form, form.label) <= allowed:
                harmless = tried
            elif len(layers) > 1:
                waiting += [layers[: len(layers) // 2], layers[len(layers) // 2 :]]
        # In a fine-tune that scales channels on purpose, a few layers may just have little effect.
        return harmless if 2 * len(harmless) >= len(unscaled) else {}
