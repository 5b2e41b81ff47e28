"""Answers as tables, files and pictures."""
