"""Expressions are evaluated over whole columns, with null and unknown values."""
