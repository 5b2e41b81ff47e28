"""Text becomes syntax nodes here. This package knows no data."""
