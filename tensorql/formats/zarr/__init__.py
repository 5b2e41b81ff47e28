"""Plain zarr arrays and groups."""
