"""The binder turns syntax into a logical plan, and the optimiser's rules make that cheaper."""
