"""`tql.impact` says how much of a change in a model's output each changed tensor accounts for."""
