"""The steps of a view turn one snapshot into another, and read no values."""
