"""Answers are drawn as text, files and pictures. Tensor names stay inert text in all of them."""
