"""This runtime runs JAX functions."""
