"""What `why` found is turned into the steps of a view."""
