"""An answer is the plain data that a statement returns, and that `output/` draws."""
