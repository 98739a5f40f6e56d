"""Modules that hold quantized weights."""

from packmul.nn.linear import Linear
from packmul.nn.moe import MoE

__all__ = ["Linear", "MoE"]
