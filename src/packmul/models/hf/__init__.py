"""Loads and saves models through transformers, which only a call imports."""
