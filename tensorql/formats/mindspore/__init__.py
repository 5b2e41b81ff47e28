"""This package reads MindSpore's checkpoints, and reads and writes its debugger's dumps."""
