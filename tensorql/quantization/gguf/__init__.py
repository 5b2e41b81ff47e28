"""GGUF keeps codes and their scales together in blocks, which are decoded as the file is read."""
