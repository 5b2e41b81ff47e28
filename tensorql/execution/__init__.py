"""A logical plan becomes its answer here, through the physical plan, scan tasks and executors."""
