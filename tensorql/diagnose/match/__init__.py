"""Each tensor of the reference is paired with the one of the actual that holds it."""
