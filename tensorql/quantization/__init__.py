"""Tensors of packed codes and scales, which formats and views both build on."""
