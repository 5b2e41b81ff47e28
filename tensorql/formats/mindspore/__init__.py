"""MindSpore's debugger dumps."""
