"""Rows are joined, grouped and judged here, and pass between the nodes of a plan as a relation."""
