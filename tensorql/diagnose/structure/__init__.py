"""These steps come before pairing: they decode, cut, join and fold tensors until each has one counterpart."""
