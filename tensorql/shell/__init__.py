"""This package holds the command line and the REPL."""
