"""numpy's `.npz` archives."""
