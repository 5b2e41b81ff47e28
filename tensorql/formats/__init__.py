"""This package holds each file format's reader and writer, and wraps live Python objects."""
