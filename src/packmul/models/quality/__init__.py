"""Measures what quantizing costs a language model, and spends bits where they help most."""
