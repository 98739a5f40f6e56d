"""Benchmarks, and the modules that they share.

Run one from the repository's root, as in `python -m benchmarks.moe`.
"""
