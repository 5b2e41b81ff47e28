"""Every cause that `why` can name. Where several fit equally well, the earlier one is named."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorql.core.boxes import Shape
from tensorql.core.tensor import Tensor
from tensorql.diagnose import arrangements, fits, row_order, symptoms
from tensorql.diagnose.hypothesis import Repair
from tensorql.diagnose.sample import Sample


@dataclass(frozen=True)
class Cause:
    """The first three hooks only propose: each repair is then measured on the whole tensor."""

    description: str
    from_shapes: Callable[[Shape, Shape], Iterable[Repair]] | None = None
    """Given the shapes of the reference and the actual."""
    from_sample: Callable[[Sample], Iterable[fits.Fit]] | None = None
    from_tensors: Callable[[Tensor, Tensor], Iterable[Repair]] | None = None
    """May read both tensors, so it runs only where nothing cheaper fits."""
    symptom: Callable[[symptoms.Discrepancy], str | None] | None = None


CAUSES: dict[str, Cause] = {
    "renamed": Cause("the same tensor under another name, found by a name rule or by content"),
    "tied": Cause("a copy of another tensor, which one side stores once and the other twice"),
    "transposed": Cause("the last two axes are swapped", from_shapes=arrangements.transposed),
    "permuted_axes": Cause("the axes are in another order", from_shapes=arrangements.permuted_axes),
    "reshaped": Cause(
        "the same values in the same order, in another shape", from_shapes=arrangements.reshaped
    ),
    "layout": Cause("the values lie in another memory order", from_shapes=arrangements.layout),
    "padded": Cause("one side has more along some axes", from_shapes=arrangements.padded),
    "rotary": Cause("each head's rows are in the other rotary order", from_shapes=arrangements.rotary),
    "permuted_rows": Cause("the slices along one axis are reordered", from_tensors=row_order.permuted_rows),
    "offset": Cause("a constant is added", from_sample=fits.offset),
    "scaled": Cause("multiplied by a constant", from_sample=fits.scaled),
    "rounded": Cause("the actual is the reference in a narrower type", from_sample=fits.rounded),
    "inputs_differ": Cause("the two runs were given different inputs", symptom=symptoms.inputs_differ),
    "overflow": Cause("the reference has values beyond the actual's type", symptom=symptoms.overflow),
    "constant": Cause("the actual is one value throughout, as if never loaded", symptom=symptoms.constant),
    "inherited": Cause("the error comes from an earlier row, in execution order", symptom=symptoms.inherited),
    "localized": Cause("a few elements, or one row, head or token", symptom=symptoms.localized),
    "unknown": Cause("no cause could be verified, as after fine-tuning"),
}
