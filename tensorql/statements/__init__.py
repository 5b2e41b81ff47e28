"""A statement goes from a syntax node to an answer. `script.py` drives that, and `verbs/` has a file each."""
