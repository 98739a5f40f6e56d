"""Works on whole models. Importing this package does not import transformers.

conversion/   quantizes a model that is in memory, and makes it dense again: `quantize_model`
calibration/  chooses codes and scales for the inputs that a model will meet
hf/           reads and writes checkpoints through transformers: `load` and `save`
parallel/     leaves each rank with its shard: `parallelize`
engine/       decodes tokens with a static cache and a CUDA graph
generating    brings transformers' `generate` to that engine
fusion        merges q, k and v, and gate and up; gating finds the epilogue for the latter
families      lists what the others must know about particular architectures
"""

from packmul.models.conversion.quantize import quantize_model
from packmul.models.generating import generate
from packmul.models.hf.loading import load
from packmul.models.hf.saving import save
from packmul.models.parallel.sharding import parallelize

__all__ = ["generate", "load", "parallelize", "quantize_model", "save"]
