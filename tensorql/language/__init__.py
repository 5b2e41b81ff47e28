"""Text to syntax nodes. Knows no data."""
