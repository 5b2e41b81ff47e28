"""This package reads and writes the safetensors format."""
