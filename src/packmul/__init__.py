"""Low-bit matrix multiplication for LLM inference on NVIDIA GPUs."""

from packmul.checkpoints import load_weights
from packmul.epilogues import clamped_swiglu, geglu, swiglu
from packmul.formats import Codebook
from packmul.integrations import offloading as _offloading
from packmul.integrations import pretrained as _pretrained
from packmul.integrations import training as _training
from packmul.integrations.pretrained import patch_transformers
from packmul.models import generate, load, parallelize, quantize_model, save
from packmul.nn import Linear, MoE
from packmul.ops.explain import explain
from packmul.ops.interleave import interleave
from packmul.ops.linear import grouped_linear, linear
from packmul.ops.moe import moe
from packmul.selfcheck import verdicts as _verdicts
from packmul.tuning.tune import tune
from packmul.tuning.warmup import warmup
from packmul.weight import Weight, pack, quantize, shard

__all__ = [
    "Codebook",
    "Linear",
    "MoE",
    "Weight",
    "clamped_swiglu",
    "explain",
    "geglu",
    "generate",
    "grouped_linear",
    "interleave",
    "linear",
    "load",
    "load_weights",
    "moe",
    "pack",
    "parallelize",
    "patch_transformers",
    "quantize",
    "quantize_model",
    "save",
    "shard",
    "swiglu",
    "tune",
    "warmup",
]

_pretrained.install()
_offloading.install()
_training.install()
_verdicts.install()


def __getattr__(name: str) -> object:
    # It subclasses a class of transformers, which is optional and slow to import.
    if name == "PackmulConfig":
        from packmul.integrations.transformers import PackmulConfig

        return PackmulConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
