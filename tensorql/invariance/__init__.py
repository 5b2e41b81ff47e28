"""`tql.invariance` holds a language model against its own plain prefill."""
