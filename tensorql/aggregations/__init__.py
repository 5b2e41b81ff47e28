"""Mergeable summaries of values, and the metrics that follow from them."""
