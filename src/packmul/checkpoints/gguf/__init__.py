"""Reads llama.cpp's GGUF files: the container, the block formats, and the model that they hold."""
