"""A trace is a recorded run. This package knows what feeds what in one, and where its error is born."""
