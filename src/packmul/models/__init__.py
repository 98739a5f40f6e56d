"""Quantizing, loading, saving and sharding models. Only calls import transformers."""

from packmul.models import peft_checks  # noqa: F401  (it registers a hook)
from packmul.models.conversion.quantize import quantize_model
from packmul.models.hf.loading import load
from packmul.models.hf.saving import save
from packmul.models.parallel.sharding import parallelize

__all__ = ["load", "parallelize", "quantize_model", "save"]
