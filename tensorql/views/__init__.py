"""A view is a snapshot that is computed lazily from others."""
