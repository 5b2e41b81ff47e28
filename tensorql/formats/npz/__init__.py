"""This package reads and writes numpy's `.npz` archives."""
