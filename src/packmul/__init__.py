"""Low-bit matrix multiplication for LLM inference on NVIDIA GPUs."""

from packmul.models import load, quantize_model
from packmul.nn import Linear
from packmul.ops.linear import linear
from packmul.weight import Weight, pack, quantize

__all__ = ["Linear", "Weight", "linear", "load", "pack", "quantize", "quantize_model"]
