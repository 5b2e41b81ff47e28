"""The writer streams tensors into the store while a program makes them."""
