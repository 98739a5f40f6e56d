"""Loads and saves models through transformers, whose loader knows every architecture.

`load` gives that loader stand-ins for the checkpoint's tensors (deferred.py), and a quantization
method (streaming.py) that reads, packs and places each one once the loader has named it.
"""
