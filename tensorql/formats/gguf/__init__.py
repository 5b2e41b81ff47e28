"""GGUF is the format of llama.cpp."""
