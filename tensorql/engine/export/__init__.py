"""Writes a snapshot in another format: a writer lays out the files, and tasks fill them in."""
