"""The causes that `why` tests."""
