"""This package moves bytes: local and remote files, zip members and atomic writes."""
