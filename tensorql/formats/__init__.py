"""Each file format's reader and writer, and live Python objects."""
