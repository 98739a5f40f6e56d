"""Modules that hold quantized weights."""

from packmul.nn.linear import Linear

__all__ = ["Linear"]
