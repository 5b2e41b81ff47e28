"""Aggregations summarise values in states that can be merged, and metrics follow from those states."""
