"""A runtime runs, records and replays one kind of model."""
