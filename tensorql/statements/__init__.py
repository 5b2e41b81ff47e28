"""One module per statement: from a syntax node to an answer."""
