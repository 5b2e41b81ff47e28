"""This runtime runs a GGUF file in the user's own build of llama.cpp."""
