"""Quantised tensors are decoded here: packed codes, their scales, and each library's way to store them."""
