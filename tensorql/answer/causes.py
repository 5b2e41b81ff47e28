"""These are the causes that `why` can name."""

from __future__ import annotations

from tensorql.core.records import dataclass


@dataclass(frozen=True)
class Cause:
    description: str
    can_be_convention: bool = True


CAUSES: dict[str, Cause] = {
    "renamed": Cause("the same tensor under another name, found by a name rule or by content"),
    "tied": Cause("a copy of another tensor, which one side stores once and the other twice"),
    "fused": Cause("the actual holds several tensors in one: side by side, in groups or stacked"),
    "split": Cause("the actual holds one tensor in several"),
    "quantized": Cause("one side is stored in a quantisation scheme"),
    "omitted": Cause("only one side holds it, as the target format requires"),
    "transposed": Cause("the last two axes are swapped"),
    "permuted_axes": Cause("the axes are in another order"),
    "reshaped": Cause("the same values in the same order, in another shape"),
    "layout": Cause("the values lie in another memory order"),
    "padded": Cause("one side has more along some axes"),
    "rotary": Cause("each head's rows are in the other rotary order"),
    "permuted_rows": Cause("the slices along one axis are reordered"),
    "flipped": Cause("a kernel is mirrored along several axes"),
    "shifted": Cause("moved by a position or two along an axis"),
    "offset": Cause("a constant is added"),
    "scaled": Cause("multiplied by a constant"),
    "channel_scaled": Cause("a factor, a sign or an offset for each row, column or block"),
    "mapped": Cause("a function of each value, such as exp"),
    "rounded": Cause("the actual is the reference in a narrower type, or both are rounded in their own way"),
    "setting": Cause("a setting of a GGUF file is not the one that the config gives", False),
    "inputs_differ": Cause("the two runs were given different inputs", False),
    "temperature": Cause("log-probabilities, of which one side's are sharper, as by a temperature", False),
    "near_tie": Cause("top-k or argmax chose differently among scores that are within rounding", False),
    "overflow": Cause("the reference has values beyond the actual's type", False),
    "constant": Cause("the actual is one value throughout, as if never loaded", False),
    "inherited": Cause("the error comes from an earlier row, in execution order", False),
    "localized": Cause("a few elements, or some rows, heads or tokens", False),
    "unknown": Cause("no cause could be verified, as after fine-tuning", False),
}
