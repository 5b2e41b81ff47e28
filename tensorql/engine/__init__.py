"""Tasks for scans, ingest and export, and the dask graphs that run them."""
