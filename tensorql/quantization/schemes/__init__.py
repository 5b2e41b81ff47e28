"""Each scheme knows how one library stores a quantised layer. `registry.py` lists them."""
