"""Each cause proposes repairs or tests a symptom. `registry.py` lists them."""
