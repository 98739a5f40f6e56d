"""Low-bit matrix multiplication for LLM inference on NVIDIA GPUs."""

from packmul.ops.linear import linear
from packmul.weight import Weight, pack, quantize

__all__ = ["Weight", "linear", "pack", "quantize"]
