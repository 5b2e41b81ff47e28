"""Each verb has a module with a `bind` function, which turns a syntax node into a plan."""
