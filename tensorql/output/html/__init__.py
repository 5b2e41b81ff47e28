"""Answers are drawn as HTML for reports and for notebooks."""
