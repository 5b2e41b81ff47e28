"""This runtime runs MLX modules, and folders that mlx-lm loads."""
