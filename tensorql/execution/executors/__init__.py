"""An executor runs tasks on threads or on a cluster, within the memory budget."""
