"""Everything that `why` knows of the values is measured here, from samples or by a scan."""
