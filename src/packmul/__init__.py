"""Low-bit matrix multiplication for LLM inference on NVIDIA GPUs."""

from packmul.checkpoints import load_weights
from packmul.epilogues import clamped_swiglu, geglu, swiglu
from packmul.formats import Codebook
from packmul.models import load, quantize_model, save, tune, warmup
from packmul.nn import Linear, MoE
from packmul.ops.explain import explain
from packmul.ops.grouped import grouped_linear
from packmul.ops.interleave import interleave
from packmul.ops.linear import linear
from packmul.ops.moe import moe
from packmul.weight import Weight, pack, quantize

__all__ = [
    "Codebook",
    "Linear",
    "MoE",
    "Weight",
    "clamped_swiglu",
    "explain",
    "geglu",
    "grouped_linear",
    "interleave",
    "linear",
    "load",
    "load_weights",
    "moe",
    "pack",
    "quantize",
    "quantize_model",
    "save",
    "swiglu",
    "tune",
    "warmup",
]
