"""Compare what sources hold beside their tensors, and decide which differences fail a gate."""
