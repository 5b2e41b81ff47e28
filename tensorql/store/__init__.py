"""The zarr store: layout, names and commits."""
