"""Two runs may hold the same tokens in other shapes: whole, in chunks, padded, packed or in a batch."""
