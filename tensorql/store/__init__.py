"""This package is the zarr store: its layout, its names and its commits."""
