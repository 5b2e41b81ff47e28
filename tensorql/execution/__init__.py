"""From a logical plan to its answer: the physical plan, scan tasks and executors."""
