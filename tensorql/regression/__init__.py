"""This package gives pytest golden-value tests.

Every run loads `hooks`, `names` and `stale`: keep them light.
"""
