"""One module per file format, each with a `FORMAT` record."""
