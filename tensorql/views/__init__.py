"""Lazy renames and tensor expressions: a snapshot in, a snapshot out."""
