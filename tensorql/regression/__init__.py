"""Golden-value tests in pytest. Every run loads `hooks`, `names` and `stale`, so those stay light."""
