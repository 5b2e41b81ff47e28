"""The `dequantize` step: each quantised layer of a checkpoint becomes the weight that it stands for."""

from tensorql.views.dequantize.step import advice_for, dequantize, looks_quantized

__all__ = ["advice_for", "dequantize", "looks_quantized"]
