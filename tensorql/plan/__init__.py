"""Binding, pairing, pruning and expressions. Reads no values."""
