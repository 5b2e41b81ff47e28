"""PyTorch's files are read as inert pickles, without torch."""
