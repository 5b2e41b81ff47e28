"""Every cause that `why` can name. Where several fit equally well, the earlier one is named."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorql.core.boxes import Shape
from tensorql.core.tensor import Tensor
from tensorql.diagnose.causes import arrangements, fits, row_order, symptoms, transforms
from tensorql.diagnose.evidence.sample import PairSample
from tensorql.diagnose.hypothesis import Hypothesis, Repair


@dataclass(frozen=True)
class Cause:
    """All but `symptom` only propose: each repair is then measured on the whole tensor."""

    description: str
    from_shapes: Callable[[Shape, Shape], Iterable[Repair]] | None = None
    """Given the shapes of the reference and the actual."""
    from_sample: Callable[[PairSample], Iterable[fits.Fit]] | None = None
    from_tensors: Callable[[Tensor, Tensor], Iterable[Repair]] | None = None
    """May read both tensors, so it runs only where nothing cheaper fits."""
    symptom: Callable[[symptoms.Discrepancy], str | None] | None = None
    last_resort: Callable[[Tensor, Tensor, PairSample], Iterable[Hypothesis]] | None = None
    """For pairs that have no other cause, not even a symptom."""


CAUSES: dict[str, Cause] = {
    "renamed": Cause("the same tensor under another name, found by a name rule or by content"),
    "tied": Cause("a copy of another tensor, which one side stores once and the other twice"),
    "fused": Cause("the actual holds several tensors in one: side by side, in groups or stacked"),
    "split": Cause("the actual holds one tensor in several"),
    "quantized": Cause("one side is stored in a quantisation scheme"),
    "transposed": Cause("the last two axes are swapped", from_shapes=arrangements.transposed),
    "permuted_axes": Cause("the axes are in another order", from_shapes=arrangements.permuted_axes),
    "reshaped": Cause(
        "the same values in the same order, in another shape", from_shapes=arrangements.reshaped
    ),
    "layout": Cause("the values lie in another memory order", from_shapes=arrangements.layout),
    "padded": Cause("one side has more along some axes", from_shapes=arrangements.padded),
    "rotary": Cause("each head's rows are in the other rotary order", from_shapes=arrangements.rotary),
    "permuted_rows": Cause(
        "the slices along one axis are reordered",
        from_shapes=arrangements.swapped_halves,
        from_tensors=row_order.permuted_rows,
    ),
    "flipped": Cause("a kernel is mirrored along several axes", from_shapes=arrangements.flipped),
    "offset": Cause("a constant is added", from_sample=fits.offset),
    "scaled": Cause("multiplied by a constant", from_sample=fits.scaled),
    "rounded": Cause("the actual is the reference in a narrower type", from_sample=fits.rounded),
    "inputs_differ": Cause("the two runs were given different inputs", symptom=symptoms.inputs_differ),
    "tie": Cause("top-k or argmax chose differently among equal scores", symptom=symptoms.tie),
    "overflow": Cause("the reference has values beyond the actual's type", symptom=symptoms.overflow),
    "constant": Cause("the actual is one value throughout, as if never loaded", symptom=symptoms.constant),
    "inherited": Cause("the error comes from an earlier row, in execution order", symptom=symptoms.inherited),
    "localized": Cause("a few elements, or one row, head or token", symptom=symptoms.localized),
    "shifted": Cause("moved by a position or two along an axis", last_resort=transforms.shifted),
    "mapped": Cause("a function of each value, such as exp", last_resort=transforms.mapped),
    "channel_scaled": Cause("a factor or a sign for each index of an axis, as from a folded batch norm"),
    "unknown": Cause("no cause could be verified, as after fine-tuning"),
}
