"""Expressions over columns, and the relation that operators pass."""
