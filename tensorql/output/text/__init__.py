"""Answers are drawn as text for terminals and pipes."""
