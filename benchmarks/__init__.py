"""Benchmarks, and the modules that they share. Run them from the repository's root."""
