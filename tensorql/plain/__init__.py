"""Compare what sources hold beside their tensors, and decides which differences fail a gate."""
