"""A scan reads tensors in tasks, and reduces their values to the states of aggregations."""
