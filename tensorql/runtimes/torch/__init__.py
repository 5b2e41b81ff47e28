"""This runtime runs torch modules."""
