"""The decoding loop behind `packmul run`. Its modules import transformers."""
