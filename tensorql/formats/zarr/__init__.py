"""This package reads and writes plain zarr arrays and groups."""
