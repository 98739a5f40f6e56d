"""The decoding loop behind `pm.generate`. Its modules import transformers."""
