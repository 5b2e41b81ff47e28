"""Each operation makes a lazy tensor, which maps a box of its output to boxes of its inputs."""
