"""The `dequantize` step: each quantised layer of a checkpoint becomes the weight that it stands for."""

from tensorql.views.dequantize.step import advice_for, dequantize, looks_quantized
from tensorql.views.dequantize.unpaired_scales import settle_unpaired_scales

__all__ = ["advice_for", "dequantize", "looks_quantized", "settle_unpaired_scales"]
