"""`tql.locate` runs a reference and its port, and finds the steps where they part."""
