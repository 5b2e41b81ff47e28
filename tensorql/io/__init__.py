"""Bytes: local and remote files, zip members and atomic writes."""
