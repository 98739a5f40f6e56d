"""Low-bit matrix multiplication for LLM inference on NVIDIA GPUs."""

from packmul.epilogues import clamped_swiglu, geglu, swiglu
from packmul.models import load, quantize_model
from packmul.nn import Linear
from packmul.ops.interleave import interleave
from packmul.ops.linear import linear
from packmul.weight import Weight, pack, quantize

__all__ = [
    "Linear",
    "Weight",
    "clamped_swiglu",
    "geglu",
    "interleave",
    "linear",
    "load",
    "pack",
    "quantize",
    "quantize_model",
    "swiglu",
]
