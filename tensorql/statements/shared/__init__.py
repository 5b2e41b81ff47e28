"""Several verbs use these helpers."""
