"""From syntax to a logical plan: nodes, the binder and the optimiser's rules."""
